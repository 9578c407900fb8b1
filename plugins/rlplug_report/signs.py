"""What a run's metrics and its final evaluation show, for the findings."""

import json
from statistics import fmean
from typing import Any

from rlplug import RunRecord


class Signs:
    def __init__(self, run: RunRecord) -> None:
        self.rows, self.recipe, self.summary = run.metrics, run.recipe, run.summary
        self.algorithm: dict[str, Any] = run.recipe["algorithm"]
        self.network: dict[str, Any] = run.recipe.get("network", {})
        self.steps = int(self.rows[-1]["steps"])
        self.is_continuous = bool(self.column("actions_at_bounds"))
        self.score: float | None = self.summary.get("eval_return_mean")
        self.random_score: float | None = self.summary.get("eval_random_return_mean")

    def column(self, name: str, start: float = 0, end: float = 1) -> list[float]:
        """Its values in a part of the run."""
        first, last = start * self.steps, end * self.steps
        return [row[name] for row in self.rows if name in row and first <= row["steps"] <= last]

    def late(self, name: str) -> list[float]:
        return self.column(name, 0.75)

    @property
    def has_reached_target(self) -> bool:
        target = self.recipe["run"].get("target_return")
        scores = [*self.column("eval_return"), *[self.score] * (self.score is not None)]
        is_reached = self.summary.get("ended_by") == "evaluation.target"
        return is_reached or (target is not None and any(score >= target for score in scores))

    @property
    def beats_random(self) -> bool | None:
        """Beyond doubt. None if no random policy has played."""
        lead = self.summary.get("eval_random_lead_interval")
        return None if lead is None else lead[0] > 0

    @property
    def is_stuck(self) -> bool:
        """Whether it does not beat random play, and its return has not risen by a quarter of its size."""
        returns = self.column("episode_return")
        if self.beats_random or len(returns) < 4:
            return not self.beats_random
        early, late = fmean(returns[: len(returns) // 20 + 1]), fmean(returns[-len(returns) // 4 :])
        return late - early <= max(abs(early), abs(late)) / 4

    def options(self, changes: dict[str, Any]) -> str:
        """The `--set` line for keys that the run has with another value. A bare key is in [algorithm]."""
        words = []
        for key, value in changes.items():
            table, _, name = key.rpartition(".")
            settings = self.recipe.get(table := table or "algorithm", {})
            if (name in settings or table == "run") and settings.get(name) != value:
                text = f"{value:.4g}" if isinstance(value, float) else json.dumps(value).strip('"')
                words.append(f"--set {table}.{name}={text}")
        return " ".join(words)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
