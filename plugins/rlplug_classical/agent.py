"""The agent of every classical method."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete

from rlplug import Agent, Array, Arrays, EnvironmentSource, Setup, UserError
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
        allowed = self._allowed(len(inputs), states, mask)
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
        if deterministic:
            return self.consider(*self._read(observations))[1].argmax(1)
        chances = self.probabilities_batch(observations, first)
        return (chances / torch.empty(chances.shape).exponential_().numpy()).argmax(1)

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        return self.consider(*self._read(observations))[0]

    def probabilities_batch(self, observations: Arrays, first: Array) -> Array:
        inputs, states, mask = self._read(observations)
        chances = self.consider(inputs, states, mask)[1]
        if not self.arrays.keys() & {"policy", "preferences"} and self.epsilon:
            allowed = self._allowed(len(inputs), states, mask)
            chances += self.epsilon * (allowed / allowed.sum(1, keepdims=True).clip(1) - chances)
        return chances

    def action_values_batch(self, observations: Arrays, first: Array) -> Array:
        inputs, states, mask = self._read(observations)
        estimates = self.consider(inputs, states, mask)[2]
        if estimates.shape[1] != self.actions:
            return super().action_values_batch(observations, first)
        return np.where(self._allowed(len(inputs), states, mask), estimates, -np.inf)

    def state_dict(self) -> dict[str, Any]:
        return {key: torch.from_numpy(array) for key, array in self.arrays.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.arrays = {key: tensor.numpy().copy() for key, tensor in state.items()}
        self.needs_mask = self.spaces.masked and "allowed" not in self.arrays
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

    def _allowed(self, count: int, states: Array | None, mask: Array | None) -> Array:
        known = (
            self.arrays["allowed"][states]
            if "allowed" in self.arrays
            else np.ones((count, self.actions), bool)
        )
        return known if mask is None else np.where((known & mask).any(1, keepdims=True), known & mask, mask)

    def _read(self, observations: Arrays) -> tuple[Array, Array | None, Array | None]:
        vectors = observations["observation"]
        states = self.states.number(vectors) if self.states else None
        inputs = states if self.features.of_states and states is not None else vectors
        return inputs, states, observations.get("action_mask")
