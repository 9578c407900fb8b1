"""Reads metrics.csv, which a spreadsheet may have saved again."""

import re
from pathlib import Path

from rlplug.contracts.report import FIRST_COLUMNS
from rlplug.system.errors import UserError
from rlplug.system.spreadsheets import Spreadsheet

LOGGED_TENSOR = re.compile(r"tensor\(([^,)]+).*\)")  # format 2 wrote these as they print


def read_metrics(path: Path, is_growing: bool) -> tuple[list[str], list[dict[str, float]]]:
    """The columns, and the rows without their empty cells."""
    if not path.exists() or not path.stat().st_size:
        return FIRST_COLUMNS, []
    sheet = Spreadsheet(path, lambda cells: "steps" in map(str.lower, cells), is_growing=is_growing)
    columns = [it.lower() if it.lower() in FIRST_COLUMNS else it for it in sheet.header]
    if "steps" not in columns:
        raise UserError(f"{sheet.where}: should name the column steps, and has {sheet.header}")

    def number(cell: str, column: str, where: str) -> float:
        if cell in ("nan", "inf", "-inf"):
            return float(cell)
        tensor = LOGGED_TENSOR.fullmatch(cell)
        return sheet.number(tensor[1] if tensor else cell, column, where)

    rows = (
        {column: number(cell, column, where) for column, cell in zip(columns, cells, strict=True) if cell}
        for where, cells in sheet
    )
    return list(filter(None, columns)), [row for row in rows if "steps" in row]
