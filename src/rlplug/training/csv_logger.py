"""metrics.csv, as a Lightning logger."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from rlplug.contracts.report import COUNTERS
from rlplug.runs.metrics_file import read_metrics
from rlplug.runs.record import RunRecord
from rlplug.system.files import write_text
from rlplug.system.output import printable


class MetricsCSV(Logger):
    """Unlike Lightning's `CSVLogger` it writes each row at once, and adds columns atomically."""

    name = "metrics"
    version = 0

    def __init__(self, folder: Path, steps: int) -> None:
        """Keeps the rows up to `steps`, which is where a resumed run goes on."""
        super().__init__()
        self.path, self._waiting = folder / "metrics.csv", dict[str, float]()
        self.columns, rows = RunRecord(folder).metrics_table
        self._rewrite(row for row in rows if row["steps"] <= steps)

    def save(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """What a callback hands to the logger itself has no step count, and joins the next row."""
        self._waiting |= {printable(name): float(value) for name, value in metrics.items()}
        if not all(name in metrics for name in COUNTERS):
            return
        row, self._waiting = self._waiting, {}
        if new := [name for name in row if name not in self.columns]:
            self.columns = self.columns + new
            self._rewrite(read_metrics(self.path, is_growing=False)[1])
        with self.path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(_cells(row))

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """recipe.toml holds them."""

    def _rewrite(self, rows: Iterable[dict[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(_cells, rows))
        write_text(self.path, text.getvalue())


def _cells(row: Mapping[str, float]) -> dict[str, float]:
    counts = ("steps", "updates", "episodes")
    return {name: int(value) if name in counts else value for name, value in row.items()}
