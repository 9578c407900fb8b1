"""CSV files as people save them, and as a spreadsheet opens them safely."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlplug import UserError


def read_rows(name: str, key: str) -> Iterator[tuple[str, list[str]]]:
    """The header, then each row that is not blank, each with its place for messages. `key` names the file."""
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig", newline="") as file:
            reader, width = csv.reader(file, skipinitialspace=True), 0
            for row in reader:
                cells = [cell.strip() for cell in row]
                while len(cells) > width and not cells[-1]:
                    cells.pop()
                if not any(cells):
                    continue
                where, width = f"{name}, row {reader.line_num}", width or len(cells)
                if len(cells) != width:
                    raise UserError(f"{where}: has {len(cells)} cells, and the header has {width}", key)
                if width == 1 and (";" in cells[0] or "\t" in cells[0]):
                    raise UserError(f"{where}: cells should be separated by commas", key)
                yield where, cells
        if not width:
            raise UserError(f"{name} is empty", key)
    except UnicodeDecodeError:
        raise UserError(f"{name}: not UTF-8 text. Save it as CSV UTF-8.", key) from None
    except (OSError, csv.Error) as error:
        raise UserError(f"{name}: {getattr(error, 'strerror', error)}", key) from None


def number(cell: str, what: str, where: str, key: str) -> float:
    """Also takes 1/3 and 25%."""
    try:
        value = (
            float(Fraction(cell))
            if "/" in cell
            else float(cell[:-1]) / 100
            if cell[-1:] == "%"
            else float(cell)
        )
    except (ValueError, ZeroDivisionError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"{where}: {what} should be a number, not {cell!r}", key)
    return value


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    pending = chain([header], rows)
    while piece := list(islice(pending, 1000)):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(piece)
        yield text.getvalue().encode()
