"""The rows that loggers get."""

from collections import Counter
from statistics import fmean
from typing import Any

import torch

from rlplug.learner import Episode, Report, info_means
from rlplug.training.callbacks import ChunkCallback
from rlplug.training.module import Training


class Metrics(ChunkCallback):
    """Gives the loggers a row of means for every `run.log_period`, every evaluation and the end."""

    def __init__(self) -> None:
        self._pending = Report()
        self._logged_steps: int | None = None

    def after_chunk(self, training: Training) -> None:
        if self._logged_steps is None:
            self._logged_steps = training.previous_steps
        self._pending = pending = Report.combine([self._pending, training.report])
        is_due = training.has_crossed(training.recipe.run.log_period) or training.trainer.should_stop
        # A row that lacks its evaluation waits for the resume.
        if training.owes_evaluation or training.steps == self._logged_steps:
            return
        if not is_due and training.eval_return is None:
            return
        row = {"steps": training.steps, "seconds": round(training.seconds, 4), "updates": training.updates}
        row["episodes"] = len(pending.episodes)
        if pending.episodes:
            row["episode_return"] = fmean(episode.score for episode in pending.episodes)
            row["episode_length"] = fmean(episode.length for episode in pending.episodes)
            row |= info_means(pending.episodes)
        if training.eval_return is not None:
            row["eval_return"] = training.eval_return
            row |= {f"eval_{name}": value for name, value in training.eval_views.items()}
        row |= {name: total / count for name, (total, count) in pending.metrics.items()} | pending.counts
        if training.recipe.trainer.callbacks:
            training.trainer.callback_metrics.update({key: torch.tensor(it) for key, it in row.items()})
        for logger in training.trainer.loggers:
            logger.log_metrics(row, step=training.steps)
        self._pending, self._logged_steps = Report(), training.steps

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
