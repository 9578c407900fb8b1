"""What the classical methods have in common."""

from typing import Any, ClassVar

import torch

from rlplug import Agent, Algorithm, Setup, UserError
from rlplug_classical.agent import LinearAgent


class Classical(Algorithm):
    """A method that is its own learner."""

    longest_log_period: ClassVar[int] = 10_000_000

    def __init__(self, setup: Setup) -> None:
        assert setup.environment is not None
        self.setup, self.settings, self.table = setup, setup.settings, setup.environment.model()

    @classmethod
    def make_learner(cls, setup: Setup) -> Any:
        return cls(setup)

    @classmethod
    def make_agent(cls, setup: Setup) -> Agent:
        return LinearAgent(setup)

    @classmethod
    def check_resources(cls, setup: Setup) -> None:
        recipe = setup.recipe
        if recipe.learners > 1 or recipe.runner.load().asynchronous:
            raise UserError(
                f"{recipe.algorithm.name} is one compiled loop, with no workers or ranks", "runner"
            )
        if recipe.env.settings.num_envs > 1:
            raise UserError(f"{recipe.algorithm.name} follows one environment", "env.num_envs")
        cls(setup)  # reads its files, so that `rlplug check` finds their mistakes


def tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return {key: torch.from_numpy(array) for key, array in arrays.items() if array is not None}
