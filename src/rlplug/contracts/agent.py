"""A trained agent, as users and the evaluation see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.system.errors import UserError

if TYPE_CHECKING:
    from rlplug.contracts.environment import EnvironmentSource, VectorEnv


class Agent(ABC):
    """Takes raw observations and gives actions that `env.step` accepts.

    A subclass writes the batched methods, which work on the arrays that `Spaces` describes.
    """

    def __init__(self, spaces: Spaces, deterministic: bool) -> None:
        self.spaces = spaces
        self.deterministic = deterministic
        """Whether `act` takes the best action when it is not told."""
        self.needs_mask = spaces.masked
        """Whether it has to be told which actions are allowed."""
        self.preprocessing: list[str] = []
        """What its run put between the bare environment and it, which a caller must apply too."""
        self._first = True

    @property
    def has_values(self) -> bool:
        """False for a policy without a critic."""
        return True

    def reset(self) -> None:
        """Begins a new episode, which clears any recurrent state."""
        self._first = True

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool | None = None) -> Any:
        """The action to take. `mask` has one truth value for each discrete action: true where allowed."""
        arrays = self._encode(observation, mask)
        greedy = self.deterministic if deterministic is None else deterministic
        actions = self.act_batch(arrays, np.array([self._first]), greedy)
        self._first = False
        return self.spaces.decode(actions)[0]

    def value(self, observation: Any, *, mask: Any = None) -> float:
        """The agent's estimate of the discounted return from here. It leaves recurrent state as it is."""
        if not self.has_values:
            raise ValueError('This agent estimates no values: its policy writes no "state_value".')
        return float(self.value_batch(self._encode(observation, mask), np.array([self._first]))[0])

    def watch(self, env: "VectorEnv") -> None:  # noqa: B027
        """Tells it which environments its batches come from, so that one that plans can copy them."""

    def as_function(self) -> tuple[Callable[[dict[str, Any]], dict[str, Any]], dict[str, Any]]:
        """For export: its deterministic form in torch operations, and its memory for one new episode.

        The function takes a batch of the arrays and the memory, as tensors by name, and may not branch on
        their values. It gives "action", "value" and the next memory.
        """
        raise UserError("This agent is no fixed function of its observations, so it cannot be exported.")

    def files(self, source: "EnvironmentSource") -> dict[str, Iterable[bytes]]:
        """What a finished run's folder should show of it, by file name. Each file comes in pieces."""
        return {}

    def _encode(self, observation: Any, mask: Any) -> Arrays:
        spaces = self.spaces
        if isinstance(observation, str) and observation in (spaces.state_names or ()):
            observation = (spaces.state_names or ()).index(observation)
        try:
            spaces.check(observation)
        except ValueError as error:
            raise ValueError(f"Expected one observation, but {error}") from None
        if mask is None and spaces.masked and isinstance(observation, Mapping):
            mask = observation.get("action_mask", None)
        if mask is None and self.needs_mask:
            raise ValueError("This agent was trained with action masks. Pass the environment's as mask=")
        arrays = spaces.encode([observation])
        return arrays if mask is None else arrays | {"action_mask": spaces.encode_mask(mask)[None]}

    @abstractmethod
    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        """One action a row. `first` is true in the rows whose episode has just begun."""

    @abstractmethod
    def value_batch(self, observations: Arrays, first: Array) -> Array:
        """One value a row."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What it has learned, as tensors and plain Python data."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
