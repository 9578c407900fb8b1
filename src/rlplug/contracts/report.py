"""What a learner tells the host about its work."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from rlplug.system.errors import TrainingError


class Episode(NamedTuple):
    """A finished episode, scored with the environment's own rewards."""

    env_index: int
    score: float
    length: int
    info: Mapping[str, float] = {}
    """Numbers that the environment reported at its end."""


def info_means(episodes: list[Episode]) -> dict[str, float]:
    """The mean of each `info` value, over the episodes that have it."""
    keys = dict.fromkeys(key for episode in episodes for key in episode.info)
    return {f"info_{key}": fmean(it.info[key] for it in episodes if key in it.info) for key in keys}


@dataclass
class Report:
    """What a learner has done since its last report."""

    updates: int = 0
    episodes: list[Episode] = field(default_factory=list)
    metrics: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The sum and the count of each metric's values."""
    finished: bool = False
    """True if there is nothing left to learn, which ends the run."""
    counts: Counter[str] = field(default_factory=Counter)
    """Metrics that are added up, and not averaged."""

    def log(self, name: str, total: float, count: int = 1) -> None:
        """`total` may be a tensor or an array of one number."""
        if type(total) is not float:
            total = _one_number(name, total)
        old_total, old_count = self.metrics.get(name, (0.0, 0))
        self.metrics[name] = (old_total + total, old_count + count)

    @classmethod
    def combine(cls, reports: Iterable[Report]) -> Report:
        combined = cls()
        for report in reports:
            combined.updates += report.updates
            combined.episodes += report.episodes
            combined.counts.update(report.counts)
            combined.finished |= report.finished
            for name, (total, count) in report.metrics.items():
                combined.log(name, total, count)
        return combined


def _one_number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TrainingError(f"The metric {name!r} should be one number, not {reprlib.repr(value)}.") from None


COUNTERS = ("steps", "seconds", "updates", "episodes")
FIRST_COLUMNS = [*COUNTERS, "episode_return", "episode_length", "eval_return"]
