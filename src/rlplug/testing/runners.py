"""Does a runner count, report and share what its learners do?"""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import torch

from rlplug.contracts.learner import Learner, Served, Team
from rlplug.contracts.report import Episode, Report
from rlplug.plugins.records import Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.validation import validate
from rlplug.testing.trial import Overrides, Trial, undisturbed


class Counting(Learner):
    """Each of its steps is an episode."""

    def __init__(self, team: Team) -> None:
        self.index, self.steps, self.unreported = team.index, 0, 0
        self.weights = torch.zeros(1)

    def advance(self, now: int, steps: int) -> int:
        self.steps += steps
        self.unreported += steps
        return steps

    def report(self) -> Report:
        count, self.unreported = self.unreported, 0
        return Report(episodes=[Episode(0, 0.0, 1)] * count)

    def agent_state(self) -> dict[str, Any]:
        return {"index": self.index, "steps": self.steps}

    state_dict = agent_state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]

    def attach(self, push: Any) -> Served:
        return Served([], [], [], torch.zeros((), dtype=torch.int64))

    def share(self, shared: list[torch.Tensor] | None) -> list[torch.Tensor]:
        return shared or [self.weights.share_memory_()]


def check_runner(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    """Has it drive learners that only count."""
    trial = Trial("runner", plugin, overrides, plugins)
    names = trial.harness() | {"runner.name": trial.plugin.name, "env.id": "none needed"}
    choice = validate(trial.draft({}, names)).runner
    with undisturbed(), closing(choice.load()(choice.settings)) as runner:
        runner.start(Counting, Team())
        start = now = 1000  # as after a resume
        for _ in range(3):
            steps, report = runner.advance(now, now + 50)
            trial.require(
                steps >= now + 50, f"stops at step {steps}, when asked to go from {now} to {now + 50}."
            )
            trial.require(
                len(report.episodes) == steps - now, "loses or repeats its learners' reports or steps."
            )
            now = steps
        states = runner.visit(lambda learner, index: learner.state_dict())
    trial.require(
        [state["index"] for state in states] == list(range(choice.load().learners_per_rank(choice.settings))),
        "should `visit` each learner in order, and give each its own `Team.index`, or checkpoints miss some.",
    )
    trial.require(
        sum(state["steps"] for state in states) == now - start, "counts other steps than were taken."
    )
