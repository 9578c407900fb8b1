"""The rows that loggers get."""

from collections import Counter
from statistics import fmean
from typing import Any

import torch

from rlplug.contracts.report import Episode, Report, info_means
from rlplug.system.errors import TrainingError
from rlplug.system.output import printable
from rlplug.training.module import Training


class Metrics:
    """Gives the loggers a row of means for every `run.log_period`, every evaluation and the end.

    `scores` are those of an evaluation that followed the last chunk, if one did.
    """

    def __init__(self) -> None:
        self._pending = Report()
        self._logged_steps: int | None = None

    def add_chunk(self, training: Training, scores: dict[str, float], owes_evaluation: bool) -> bool:
        """Says whether a row is due. One that lacks its evaluation waits for the resume."""
        if self._logged_steps is None:
            self._logged_steps = training.previous_steps
        self._pending = Report.combine([self._pending, training.report, training.take_logged()])
        is_due = (
            scores or training.has_crossed(training.recipe.run.log_period) or training.trainer.should_stop
        )
        return bool(is_due) and not owes_evaluation and training.steps != self._logged_steps

    def as_tensors(self, training: Training, scores: dict[str, float]) -> dict[str, torch.Tensor]:
        return {key: torch.tensor(it) for key, it in self._row(training, scores).items()}

    def write_row(self, training: Training, scores: dict[str, float]) -> None:
        self._pending = Report.combine([self._pending, training.take_logged()])
        row = self._row(training, scores)
        for logger in training.trainer.loggers:
            logger.log_metrics(row, step=training.steps)
        self._pending, self._logged_steps = Report(), training.steps

    def _row(self, training: Training, scores: dict[str, float]) -> dict[str, float]:
        pending = self._pending
        row = {"steps": training.steps, "seconds": round(training.seconds, 4), "updates": training.updates}
        if taken := {*row, "eval_return"} & {*pending.metrics, *pending.counts}:
            raise TrainingError(f"A plugin or a callback logs {taken.pop()!r}, which is rlplug's own column.")
        row["episodes"] = len(pending.episodes)
        if pending.episodes:
            row["episode_return"] = fmean(episode.score for episode in pending.episodes)
            row["episode_length"] = fmean(episode.length for episode in pending.episodes)
            row |= info_means(pending.episodes)
        row |= {"curriculum_stage": training.stage} if training.stage else {}
        row |= {f"eval_{name}": value for name, value in scores.items()}
        row |= {name: total / count for name, (total, count) in pending.metrics.items()} | pending.counts
        return {printable(name): float(value) for name, value in row.items()}

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            [it.env_index, float(it.score), int(it.length), dict(it.info)] for it in self._pending.episodes
        ]
        metrics = {name: (float(total), int(count)) for name, (total, count) in self._pending.metrics.items()}
        counts = dict(self._pending.counts)
        return {
            "episodes": episodes,
            "counts": counts,
            "metrics": metrics,
            "logged_steps": self._logged_steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        episodes = [Episode(*episode) for episode in state_dict["episodes"]]
        self._pending = Report(
            episodes=episodes, metrics=state_dict["metrics"], counts=Counter(state_dict["counts"])
        )
        self._logged_steps = state_dict["logged_steps"]
