"""metrics.csv, as a Lightning logger."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from rlplug.run_folder import write_text

FIRST_COLUMNS = ["steps", "seconds", "updates", "episodes", "episode_return", "episode_length", "eval_return"]


class MetricsCSV(Logger):
    """Unlike Lightning's `CSVLogger` it writes each row at once, and adds columns atomically."""

    name = "metrics"
    version = 0

    def __init__(self, path: Path, steps: int) -> None:
        """Keeps the whole rows up to `steps`, which is where a resumed run goes on."""
        super().__init__()
        text = path.read_text(encoding="utf-8-sig") if steps and path.exists() else ""
        rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
        self.path, self.columns = path, list(rows.fieldnames or FIRST_COLUMNS)
        self._rewrite([row for row in rows if float(row["steps"]) <= steps])

    def save(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if new := [name for name in metrics if name not in self.columns]:
            self.columns = self.columns + new
            with self.path.open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            self._rewrite(rows)
        with self.path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(metrics)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """recipe.toml holds them."""

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
