"""The agent of every classical method."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import Discrete

from rlplug import Agent, Algorithm, Array, Arrays, EnvironmentSource, Setup, UserError
from rlplug.kit import mask_scores
from rlplug_classical.features import Matrix, States, make_features


class LinearAgent(Agent):
    """Its state has "values", the weights of V [features, 1] or of Q [features, actions].

    It follows a "policy" [states or 1, actions] if it has one, or the softmax of "preferences"
    [features, actions], and is otherwise greedy. It may have "allowed" actions and a "features" matrix.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic)
        self.features = make_features(setup.settings, setup.spaces, None, is_saved=True)
        self.states, self.actions = States.of(setup.spaces), setup.spaces.action_counts[0]
        self.epsilon = getattr(setup.settings, "epsilon_end", 0)
        self.arrays: Arrays = {}

    def consider(
        self, inputs: Array, states: Array | None, mask: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """For a batch of the features' inputs: each state's value, the chances of its actions, and Q or V."""
        arrays, (indices, amounts) = self.arrays, self.features(inputs)
        allowed = (
            arrays["allowed"][states] if "allowed" in arrays else np.ones((len(inputs), self.actions), bool)
        )
        allowed = (
            allowed
            if mask is None
            else np.where((allowed & mask).any(1, keepdims=True), allowed & mask, mask)
        )
        estimates = np.einsum("bk,bka->ba", amounts, arrays["values"][indices])
        if "policy" in arrays:
            chances = arrays["policy"][states if len(arrays["policy"]) > 1 else [0] * len(inputs)] * allowed
            chances = np.where(chances.any(1, keepdims=True), chances, allowed)
        elif "preferences" in arrays:
            scores = np.where(
                allowed, np.einsum("bk,bka->ba", amounts, arrays["preferences"][indices]), -1e300
            )
            chances = np.exp(scores - scores.max(1, keepdims=True)) * allowed
        else:
            chances = (
                np.arange(self.actions) == np.where(allowed, estimates, -np.inf).argmax(1)[:, None]
            ) * allowed
        chances = chances / np.maximum(chances.sum(1, keepdims=True), 1e-300)
        return (chances * estimates).sum(1), chances, estimates

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        chances = self._consider(observations)[1]
        if deterministic:
            return chances.argmax(1)
        if not self.arrays.keys() & {"policy", "preferences"} and self.epsilon:
            allowed = observations.get("action_mask", np.ones(chances.shape))
            chances += self.epsilon * (allowed / allowed.sum(1, keepdims=True) - chances)
        return (chances / torch.empty(chances.shape).exponential_().numpy()).argmax(1)

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        return self._consider(observations)[0]

    def state_dict(self) -> dict[str, Any]:
        return {key: torch.from_numpy(array) for key, array in self.arrays.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.arrays = {key: tensor.numpy().copy() for key, tensor in state.items()}
        if isinstance(self.features, Matrix):
            self.features = Matrix(self.arrays["features"])
        if (shape := self.arrays["values"].shape) not in (
            (self.features.size, 1),
            (self.features.size, self.actions),
        ):
            raise ValueError(f"Its weights are {shape}, and there are {self.features.size} features")

    def as_function(self) -> tuple[Any, dict[str, Any]]:
        """A table of what it does in each state."""
        space = self.spaces.observation_space
        if not isinstance(space, Discrete) or not self.features.of_states:
            raise UserError(f"A classical agent is exported only for Discrete observations, not {space}.")
        states = np.arange(space.n)
        values, chances, estimates = self.consider(states, states)
        is_greedy = not self.arrays.keys() & {"policy", "preferences"} and "allowed" not in self.arrays
        table, worth = torch.from_numpy(estimates if is_greedy else chances), torch.tensor(values).float()

        def function(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            state = inputs["observation"].argmax(-1)
            scores = mask_scores(table[state], inputs.get("action_mask"))
            return {
                "action": scores.argmax(-1),
                "value": scores.amax(-1).float() if is_greedy else worth[state],
            }

        return function, {}

    def files(self, source: EnvironmentSource) -> dict[str, Iterable[bytes]]:
        from rlplug_classical.results import describe

        return describe(self, source.model())

    def _consider(self, observations: Arrays) -> tuple[Array, Array, Array]:
        vectors = observations["observation"]
        states = self.states.number(vectors) if self.states else None
        inputs = states if self.features.of_states and states is not None else vectors
        return self.consider(inputs, states, observations.get("action_mask"))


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
