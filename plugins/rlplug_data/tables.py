"""The columns of a CSV or Parquet file, as arrays."""

import re
from collections.abc import Callable, Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rlplug import Array, Spreadsheet, UserError
from rlplug_data.episodes import KEY

ROWS_AT_ONCE = 250  # more would outlive the young generations, and wake the garbage collector
WORDS = dict.fromkeys(("true", "yes"), 1.0) | dict.fromkeys(("false", "no"), 0.0)
WORDS |= dict.fromkeys(("", "nan", "na", "n/a", "null", "none"), np.nan)


def plain(name: str) -> str:
    """A column's name, whatever its letter case and punctuation: "Obs[0]" is "obs_0"."""
    return re.sub(r"(?<=[^\W\d_])(?=\d+$)", "_", re.sub(r"[\W_]+", "_", name.casefold()).strip("_"))


class Table:
    """`header` has plain names. `read` gives floats, with NaN for an empty cell, or text for `labels`."""

    header: list[str]

    def __init__(self, path: str, is_header: Callable[[list[str]], bool]) -> None:
        self.path, self._sheet = path, None
        if path.lower().endswith((".parquet", ".pq")):
            self._columns = _parquet_columns(path)
            self.header = list(self._columns)
        else:
            self._sheet = Spreadsheet(path, lambda cells: is_header(list(map(plain, cells))), KEY)
            self.header = list(map(plain, self._sheet.header))

    def read(self, names: Collection[str], labels: Collection[str]) -> tuple[dict[str, Array], Array]:
        """These columns, and each row's number in the file."""
        if twice := [it for it in names if self.header.count(it) > 1]:
            raise UserError(f"{self.path} has two columns named {twice[0]!r}", KEY)
        if (sheet := self._sheet) is None:
            columns = {name: self._from_parquet(name, name in labels) for name in names}
            return columns, 1 + np.arange(len(next(iter(columns.values()))))
        pieces: dict[Any, list[Array]] = {name: [] for name in (*names, None)}
        while rows := list(islice(sheet, ROWS_AT_ONCE)):
            places, cells = zip(*rows, strict=True)
            columns_now = list(zip(*cells, strict=True))
            for name in names:
                own = columns_now[self.header.index(name)]
                pieces[name].append(np.array(own) if name in labels else _numbers(sheet, own, name, places))
            pieces[None].append(np.array([it.rpartition(" ")[2] for it in places], np.int64))
        if not pieces[None]:
            raise UserError(f"{self.path} has no rows", KEY)
        return {name: np.concatenate(pieces.pop(name)) for name in names}, np.concatenate(pieces[None])

    def _from_parquet(self, name: str, is_label: bool) -> Array:
        column = self._columns[name]
        try:
            return column if is_label else column.astype(np.float64)
        except (TypeError, ValueError):
            raise UserError(f"{self.path}: the column {name!r} should hold numbers", KEY) from None


def _numbers(sheet: Spreadsheet, cells: Any, name: str, places: Any) -> Array:
    if sheet.separator == ",":  # with another, a point may part thousands
        try:
            return np.array(cells, np.float64)
        except ValueError:
            pass
    rows = zip(cells, places, strict=True)
    return np.array(
        [WORDS[it.lower()] if it.lower() in WORDS else sheet.number(it, name, at) for it, at in rows]
    )


def _parquet_columns(path: str) -> dict[str, Any]:
    """A column of lists becomes a column for each of their entries."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ModuleNotFoundError:
        raise UserError("Parquet needs the data extra. Run: pip install pyarrow", KEY) from None
    columns: dict[str, Any] = {}
    try:
        table = parquet.read_table(Path(path).expanduser())
        for name, column in zip(table.column_names, table.columns, strict=True):
            if hasattr(column.type, "value_field"):
                entries = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
                if (
                    len(np.unique(column.combine_chunks().value_lengths().to_numpy(zero_copy_only=False)))
                    == 1
                ):
                    columns |= {
                        f"{plain(name)}_{at}": it for at, it in enumerate(entries.reshape(len(column), -1).T)
                    }
            elif plain(name) in columns:
                raise UserError(f"{path} has two columns named {plain(name)!r}", KEY)
            else:
                columns[plain(name)] = column.to_numpy()
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path}: {error}", KEY) from None
    if not len(table):
        raise UserError(f"{path} has no rows", KEY)
    return columns
