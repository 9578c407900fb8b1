"""What commands that write files have in common."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rlplug.system.errors import UserError


def require_output(option: str, path: Path, suffixes: Sequence[str]) -> None:
    """Refuses a file that could not be written, before any work is spent on it."""
    if path.suffix.lower() not in suffixes or path.is_dir() or not path.parent.is_dir():
        endings = " or ".join(suffixes)
        raise UserError(f"{option} {path}: should be a file that ends in {endings}, in a folder that exists.")
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{option} {path}: its folder cannot be written to.")


def as_text(cell: str) -> str:
    """A cell of a CSV file that a spreadsheet would take for a formula gets an apostrophe."""
    return f"'{cell}" if re.match(r"(?![-+]\d+\Z) *[-=+@\t\r]", cell) else cell


def printable(text: str) -> str:
    """With an escape such as `\\x1b` for each character that a terminal would obey or XML would refuse."""
    if text.isprintable():
        return text
    joiners = "\u200c\u200d"  # some scripts are spelt with them
    return "".join(it if it.isprintable() or it in joiners else ascii(it)[1:-1] for it in text)
