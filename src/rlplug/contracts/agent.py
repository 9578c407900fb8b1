"""A trained agent, as users and the evaluation see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlplug.contracts.batches import encode_many, is_one_observation
from rlplug.contracts.space_parts import at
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
        self.groups: dict[str, Agent] = {}
        """In a run with several agents: the policy of each group that has learned."""
        self.acting_spaces = spaces
        """What its policy needs, which leaves out any parts that only a critic reads."""
        self._first = True

    @property
    def has_memory(self) -> bool:
        """Whether an action depends on the episode's earlier observations."""
        return False

    @property
    def has_values(self) -> bool:
        """False for a policy without a critic."""
        return True

    def reset(self) -> None:
        """Begins a new episode, which clears any recurrent state."""
        self._first = True

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool | None = None) -> Any:
        """The action to take. `mask` has one truth value for each discrete action: true where allowed."""
        arrays = self.encode(observation, mask, self.acting_spaces)
        greedy = self.deterministic if deterministic is None else deterministic
        actions = self.act_batch(arrays, np.array([self._first]), greedy)
        self._first = False
        return self.spaces.decode(actions)[0]

    def value(self, observation: Any, *, mask: Any = None) -> float:
        """The agent's estimate of the discounted return from here. It leaves recurrent state as it is."""
        if not self.has_values:
            raise ValueError('This agent estimates no values: its policy writes no "state_value".')
        arrays = self.encode(observation, mask, self.valuing_spaces)
        return float(self.value_batch(arrays, np.array([self._first]))[0])

    def act_many(
        self, observations: Any, *, mask: Any = None, deterministic: bool | None = None, first: Any = None
    ) -> Any:
        """An action for each of a list of observations, or of a batch as vector environments give it.

        An agent with memory takes the rows for episodes that go on side by side from call to call. `first`
        is true for all of them, or for each, that has just begun.
        """
        arrays = self._encode_many(observations, mask, self.acting_spaces)
        greedy = self.deterministic if deterministic is None else deterministic
        if not (count := len(next(iter(arrays.values())))):
            actions = self.spaces.actions.first(0)
        elif not self.has_memory:
            actions = self.act_rows(arrays, greedy)
        elif first is None:
            raise ValueError("This agent has a memory. Say with first= which rows begin an episode.")
        else:
            actions = self.act_batch(arrays, np.broadcast_to(np.asarray(first, bool), count).copy(), greedy)
        return self.spaces.actions.decode_batch(actions)

    def probabilities(self, observations: Any, *, mask: Any = None) -> Array:
        """The chance of each discrete action when it samples, for one observation or for many."""
        return self._consider(self.probabilities_batch, observations, mask, self.acting_spaces)

    def action_values(self, observations: Any, actions: Any = None, *, mask: Any = None) -> Array:
        """Q for one observation or for many: of each discrete action, or else of the given `actions`."""

        def values(arrays: Arrays, first: Array) -> Array:
            if actions is not None:
                arrays = arrays | {"action": self._encode_actions(actions, len(first))}
            return self.action_values_batch(arrays, first)

        if (actions is None) != (self.spaces.action_kind != "continuous"):
            raise ValueError("Pass actions if, and only if, they are continuous.")
        return self._consider(values, observations, mask, self.valuing_spaces)

    @property
    def valuing_spaces(self) -> Spaces:
        return self.spaces

    def act_where(self, is_acting: Array, observations: Arrays, first: Array, deterministic: bool) -> Array:
        """`act_batch`, in which the other rows keep their memory as it is."""
        return self.act_batch(observations, first, deterministic)

    def act_rows(self, observations: Arrays, deterministic: bool) -> Array:
        """`act_batch` for any number of unrelated rows, of an agent without memory."""
        return self.act_batch(
            observations, np.ones(len(next(iter(observations.values()))), bool), deterministic
        )

    def probabilities_batch(self, observations: Arrays, first: Array) -> Array:
        """[rows, actions] or [rows, parts, choices]. It leaves recurrent state as it is."""
        raise ValueError("This agent has no probabilities of discrete actions.")

    def action_values_batch(self, observations: Arrays, first: Array) -> Array:
        """[rows, actions], with -inf where forbidden; or [rows] for the arrays' "action"."""
        raise ValueError("This agent estimates no values of actions. Ask it for `value` or `probabilities`.")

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

    def _consider(
        self, method: Callable[[Arrays, Array], Array], seen: Any, mask: Any, spaces: Spaces
    ) -> Array:
        if is_one_observation(spaces, seen):
            return method(self.encode(seen, mask, spaces), np.array([self._first]))[0]
        if self.has_memory:
            raise ValueError(
                "This agent has a memory, and considers one observation of its episode at a time."
            )
        arrays = self._encode_many(seen, mask, spaces)
        return method(arrays, np.ones(len(next(iter(arrays.values()))), bool))

    def _encode_actions(self, actions: Any, count: int) -> Array:
        layout = self.spaces.actions
        if layout.is_nested and isinstance(actions, list):
            return layout.encode(actions)
        return layout.encode_parts({it: np.reshape(at(actions, it), (count, -1)) for it, *_ in layout.parts})

    def _encode_many(self, observations: Any, masks: Any, spaces: Spaces) -> Arrays:
        arrays = encode_many(spaces, observations)
        if masks is None and spaces.masked and ("action_mask",) in spaces.spans:
            is_columns = isinstance(observations, Mapping)
            masks = observations["action_mask"] if is_columns else [it["action_mask"] for it in observations]
        if masks is None and self.needs_mask:
            raise ValueError("This agent was trained with action masks. Pass one for each row as mask=")
        if masks is None:
            return arrays
        if len(masks) != len(next(iter(arrays.values()))):
            raise ValueError("Pass as many masks as observations.")
        return arrays | {"action_mask": spaces.actions.encode_masks(masks)}

    def encode(self, observation: Any, mask: Any, spaces: Spaces | None = None) -> Arrays:
        """One raw observation, checked, as a batch of one."""
        spaces = spaces or self.spaces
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
