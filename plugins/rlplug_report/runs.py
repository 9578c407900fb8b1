"""Finds run folders, and reads from each what a report needs."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rlplug import RunRecord, UserError, printable, shareable
from rlplug_report.statistics import Floats


class Run:
    """Without a `metric`, its curve is the training return and its score the final evaluation."""

    def __init__(self, path: Path, metric: str | None) -> None:
        record = RunRecord(path)
        self.path, self.settings, self.summary = path, dict(_flat(record.recipe)), record.summary
        if not {"env.id", "algorithm.name"} <= self.settings.keys():
            raise UserError(f"{path / 'recipe.toml'} is not the recipe of a run.")
        self.score_column = record.score_column
        self.task = printable(str(shareable("env.id", self.settings["env.id"])))
        self.status, self.has_ended = (
            printable(str(self.summary.get("status", "unfinished"))),
            record.has_ended,
        )
        rows, self.findings = record.metrics, list(map(printable, record.findings()))
        self.columns = {name for row in rows for name in row}
        self.steps, self.seconds = (rows[-1].get(key, 0) if rows else 0 for key in ("steps", "seconds"))
        spellings = [name for name in sorted(self.columns) if name.lower() == (metric or "").lower()]
        metric = spellings[0] if spellings and metric not in spellings else metric
        self.metric = metric or ("episode_return" if "episode_return" in self.columns else "eval_return")
        shown = [row for row in rows if np.isfinite(row.get(self.metric, np.nan))]
        self.values = np.array([row[self.metric] for row in shown])
        self.axes = {key: np.array([row.get(key, 0) for row in shown]) for key in ("steps", "seconds")}
        is_mean = self.metric == "episode_return"
        self.weights = np.array([(row.get("episodes") or 1) if is_mean else 1 for row in shown])
        evaluations = [row for row in rows if "eval_return" in row]
        self.evaluations = {
            key: np.array([row.get(key, 0) for row in evaluations if self.metric == "episode_return"])
            for key in ("steps", "seconds", "eval_return")
        }
        """To draw beside the training return."""
        self.random_score = None if metric else self.summary.get("eval_random_return_mean")
        self.best_evaluation = max((row["eval_return"] for row in evaluations), default=-np.inf)
        last = self.summary if self.has_ended else evaluations[-1] if evaluations else {}
        self.has_cut_episodes = bool(last.get("eval_episodes_cut"))
        is_whole = self.status != "failed" and not self.has_cut_episodes
        self.human_percent = last.get("eval_human_normalized_percent") if is_whole else None
        self.score: float | None = last.get("eval_return_mean", last.get("eval_return"))
        if metric == self.score_column != "eval_return":
            self.score = last.get(metric)
        elif metric:
            self.score = float(self.values[-max(len(shown) // 10, 1) :].mean()) if shown else None
        if self.status == "failed":
            self.score = None

    @cached_property
    def has_ended_well(self) -> bool:
        """At its target, or with nothing left to learn, and so with no need of the steps that others took."""
        is_early = self.steps < self.settings.get("run.steps", 0) and "run.minutes" not in self.settings
        return self.status == "finished" and (
            is_early
            or self.summary.get("ended_by") == "evaluation.target"
            or self.best_evaluation >= self.settings.get("run.target_return", np.inf)
        )

    def curve(self, axis: str, grid: Floats) -> Floats:
        """Means over the stretch before each point. After its end, its last value holds."""
        places = np.searchsorted(grid, self.axes[axis]).clip(max=len(grid) - 1)
        totals, weights, where = (
            np.bincount(places, it * self.weights, len(grid)) for it in (self.values, 1, self.axes[axis])
        )
        filled = weights > 0
        return np.interp(grid, where[filled] / weights[filled], totals[filled] / weights[filled])


def find_runs(paths: list[Path]) -> list[Path]:
    """Run folders, and all those below other folders. Each counts once."""
    found: dict[Path, Path] = {}
    for path in paths:
        below = []
        for folder, inner, names in os.walk(path.expanduser()):
            inner.sort()
            if "recipe.toml" in names and ("metrics.csv" in names or "checkpoints" in inner):
                below.append(Path(folder))
                inner.clear()
        if not below and not (path.is_file() and len(paths) > 1):  # `runs/*` also matches files
            raise UserError(f"{path} is not a run folder, and has none below it.")
        found |= {run.resolve(): run for run in below}
    if not found:
        raise UserError("None of these is a run folder.")
    return list(found.values())


def _flat(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tables.items():
        yield from (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(printable(prefix + key), value)]
        )
