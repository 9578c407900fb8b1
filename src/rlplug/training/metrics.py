"""The rows that loggers get."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

from rlplug.errors import TrainingError
from rlplug.learner import Episode, Report, info_means
from rlplug.output import printable
from rlplug.training.callbacks import ChunkCallback
from rlplug.training.module import Training


class Metrics(ChunkCallback):
    """Gives the loggers a row of means for every `run.log_period`, every evaluation and the end.

    `before_writing` is called once a row's values are in `callback_metrics`, and may log more.
    """

    def __init__(self, before_writing: Callable[[Training], None]) -> None:
        self._pending, self._before_writing = Report(), before_writing
        self._logged_steps: int | None = None

    def after_chunk(self, training: Training) -> None:
        if self._logged_steps is None:
            self._logged_steps = training.previous_steps
        self._pending = Report.combine([self._pending, training.report, training.take_logged()])
        trainer = training.trainer
        is_due = training.has_crossed(training.recipe.run.log_period) or trainer.should_stop
        # A row that lacks its evaluation waits for the resume.
        if training.owes_evaluation or training.steps == self._logged_steps:
            return
        if not is_due and training.eval_return is None:
            return
        if training.recipe.trainer.callbacks:
            trainer.callback_metrics.update(
                {key: torch.tensor(it) for key, it in self._row(training).items()}
            )
            self._before_writing(training)
            self._pending = Report.combine([self._pending, training.take_logged()])
        row = self._row(training)
        for logger in trainer.loggers:
            logger.log_metrics(row, step=training.steps)
        self._pending, self._logged_steps = Report(), training.steps

    def _row(self, training: Training) -> dict[str, float]:
        pending = self._pending
        row = {"steps": training.steps, "seconds": round(training.seconds, 4), "updates": training.updates}
        if taken := {*row, "eval_return"} & {*pending.metrics, *pending.counts}:
            raise TrainingError(f"A plugin or a callback logs {taken.pop()!r}, which is rlplug's own column.")
        row["episodes"] = len(pending.episodes)
        if pending.episodes:
            row["episode_return"] = fmean(episode.score for episode in pending.episodes)
            row["episode_length"] = fmean(episode.length for episode in pending.episodes)
            row |= info_means(pending.episodes)
        if training.eval_return is not None:
            row["eval_return"] = training.eval_return
            row |= {f"eval_{name}": value for name, value in training.eval_views.items()}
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
