"""Reads a CSV file as people and their spreadsheets save it."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

from rlplug.system.errors import UserError

SEPARATORS = ",;\t|"
MOST_LINES_ABOVE_HEADER = 100
# Numbers whose one mark may part either thousands or decimals.
COMMA_IN_DOUBT, POINT_IN_DOUBT = (re.compile(rf"[-+]?[1-9]\d{{0,2}}{mark}\d{{3}}") for mark in (",", r"\."))
GROUPED = re.compile(r"[-+]?\d{1,3}([,.'\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


class Spreadsheet:
    """Its header is the first line whose cells `is_header` accepts. Iterating gives the rows below it.

    Each row comes after its place, for messages. Errors are a `UserError` of the recipe key `key`. With
    `is_growing`, a last line that has no line end is left out, since it may be half written.
    """

    def __init__(
        self,
        path: str | Path,
        is_header: Callable[[list[str]], bool],
        key: str | None = None,
        is_growing: bool = False,
    ) -> None:
        self.name, self.key, self.separator = str(path), key, ","
        self._has_decimal_comma, self._doubtful = False, ""
        self._rows = self._read(is_header, is_growing)
        self.where, self.header = next(self._rows)

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        return self._rows

    def number(self, cell: str, what: str, where: str) -> float:
        """Also takes 1/3, 25%, 0,5 and 1,000.5."""
        try:
            value = float(cell)
        except ValueError:
            value = self._spelt_otherwise(cell, where)
        if self.separator != "," and POINT_IN_DOUBT.fullmatch(cell):
            self._doubtful = f"{where}: {cell}"
        if self._doubtful and self._has_decimal_comma:
            raise UserError(f"{self._doubtful} has a point, in a file with decimal commas", self.key)
        if not math.isfinite(value):
            raise UserError(f"{where}: {what} should be a number, not {cell!r}", self.key)
        return value

    def _spelt_otherwise(self, cell: str, where: str) -> float:
        text = cell.replace("\u2212", "-").removesuffix("%").strip()
        if COMMA_IN_DOUBT.fullmatch(text):
            if self.separator != ";":
                meanings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
                raise UserError(f"{where}: {cell!r} could be {meanings}. Write one of those.", self.key)
        elif not POINT_IN_DOUBT.fullmatch(text) and (grouped := GROUPED.fullmatch(text)):
            text = text if text.lstrip("+-").startswith("0") else text.replace(grouped[1], "")
        self._has_decimal_comma |= "," in text
        try:
            value = float(Fraction(text.replace(" ", "")) if "/" in text else text.replace(",", "."))
        except (ValueError, ZeroDivisionError, OverflowError):
            return math.nan
        return value / 100 if cell.endswith("%") else value

    def _read(
        self, is_header: Callable[[list[str]], bool], is_growing: bool
    ) -> Iterator[tuple[str, list[str]]]:
        try:
            with Path(self.name).expanduser().open(encoding="utf-8-sig", newline="") as file:
                top = list(islice(file, MOST_LINES_ABOVE_HEADER))
                above, self.separator = _find_header(top, is_header)
                lines = (it for it in chain(top[above:], file) if not is_growing or it[-1] in "\r\n")
                reader, width = csv.reader(lines, delimiter=self.separator, skipinitialspace=True), 0
                for row in reader:
                    if not any(cells := _tidy(row, width)):
                        continue
                    where, width = f"{self.name}, row {above + reader.line_num}", width or len(cells)
                    if len(cells) != width:
                        problem = f"has {len(cells)} cells, and the header has {width}"
                        raise UserError(f"{where}: {problem}", self.key)
                    yield where, cells
            if not width:
                raise UserError(f"{self.name} is empty", self.key)
        except UnicodeDecodeError:
            raise UserError(f"{self.name}: not UTF-8 text. Save it as CSV UTF-8.", self.key) from None
        except (OSError, csv.Error) as error:
            raise UserError(f"{self.name}: {getattr(error, 'strerror', error)}", self.key) from None


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """Its line and separator. With none, the caller is given the first line, to say what that lacks."""
    for index, line in enumerate(lines):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if is_header(_tidy(next(csv.reader([line], delimiter=separator, skipinitialspace=True)), 0)):
                return index, separator
    return 0, max(SEPARATORS, key="".join(lines[:1]).count)


def _tidy(row: list[str], width: int) -> list[str]:
    cells = list(map(str.strip, row))
    if not "".join(cells).isascii():
        cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    while len(cells) > width and not cells[-1]:
        cells.pop()
    return cells
