"""Moves the training environments through the stages of `[curriculum]`."""

from collections.abc import Mapping
from functools import partial
from math import fsum
from typing import Any

from rlplug.contracts.learner import Learner
from rlplug.contracts.report import Episode
from rlplug.contracts.runner import Runner
from rlplug.recipe.model import Recipe
from rlplug.system.errors import UserError


class Curriculum:
    """Every rank sees all episodes, and so decides alike."""

    def __init__(self, recipe: Recipe, runner: Runner) -> None:
        assert recipe.curriculum is not None
        self.settings, self._runner, self.stage = recipe.curriculum, runner, 0
        # The first episodes to end are the shortest, so every environment should have ended some.
        self._enough = max(self.settings.episodes, 2 * recipe.learners * recipe.env.settings.num_envs)
        self._scores: list[float] = []

    @property
    def until_step(self) -> int | None:
        return self.settings.stages[self.stage].until_step

    def apply(self, restarts: bool = False) -> None:
        self._runner.visit(partial(_change, self.settings.values(self.stage), restarts))

    def advance(self, steps: int, episodes: list[Episode], judges: bool) -> None:
        """Scores are judged only where a row of metrics ends, since other chunks end by the clock."""
        settings, before = self.settings, self.stage
        if (target := settings.stages[before].until_score) is not None:
            self._scores += map(self._score, episodes)
            if judges and len(self._scores) >= self._enough:
                mean, self._scores = fsum(self._scores) / len(self._scores), []
                self.stage += mean <= target if settings.direction == "min" else mean >= target
        while self.until_step is not None and steps >= self.until_step:
            self.stage += 1
        if self.stage != before:
            self._scores = []
            self.apply(restarts=True)

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "scores": self._scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stage, self._scores = state["stage"], state["scores"]
        self.apply()

    def _score(self, episode: Episode) -> float:
        if self.settings.metric is None:
            return float(episode.score)
        if (key := self.settings.metric.removeprefix("info_")) not in episode.info:
            raise UserError(f"an episode ended with no number in info[{key!r}]", "curriculum.metric")
        return episode.info[key]


def _change(values: Mapping[str, Any], restarts: bool, learner: Learner, index: int) -> None:
    learner.change_environments(values)
    if restarts:
        learner.restart_episodes()
