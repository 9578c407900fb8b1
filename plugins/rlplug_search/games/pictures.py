"""A position's text as an image, with stones for X and O."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rlplug import Array

CELL = 40
STONES = {"X": "#1d1d1d", "O": "#fafafa"}


def picture(text: str, size: tuple[int, int] | None) -> Array:
    """A character is half a cell wide. `size` is that of the film's first frame, which all must have."""
    lines = text.splitlines() or [""]
    size = size or ((max(map(len, lines)) + 3) * CELL // 2, (len(lines) + 1) * CELL)
    image, font = Image.new("RGB", size, "#dcb878"), ImageFont.load_default(CELL // 2)
    pen = ImageDraw.Draw(image)
    for row, line in enumerate(lines):
        for column, mark in enumerate(line):
            centre = (column + 2) * CELL // 2, (row + 1) * CELL
            is_alone = not (line[max(column - 1, 0) : column] + line[column + 1 : column + 2]).strip()
            if is_alone and mark in STONES and not line.lstrip().startswith("A "):
                pen.circle(centre, 0.46 * CELL, STONES[mark], "#1d1d1d")
            elif is_alone and mark == ".":
                pen.circle(centre, 2, "#5a4420")
            else:
                pen.text(centre, mark, "#3a2c14", font, "mm")
    return np.asarray(image)
