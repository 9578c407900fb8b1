"""Policies to put beside an agent: random actions, and a user's rule."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym

from rlplug.contracts.agent import Agent
from rlplug.contracts.conversions import encode_actions, split_parts
from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.system.errors import UserError
from rlplug.system.processes import import_named


class Baseline(Agent):
    """It has learned nothing."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces, deterministic=True)

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        return np.full(len(first), np.nan)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class RandomPolicy(Baseline):
    """Uniform over the allowed actions, or over the range that counts as -1 to 1."""

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        spaces, shape = self.spaces, (len(first), *self.spaces.action.shape)
        if spaces.action_kind == "continuous":
            return np.random.uniform(-1, 1, shape).astype(np.float32)
        if (mask := observations.get("action_mask")) is not None:
            return np.where(mask, np.random.random(mask.shape), -1).argmax(-1)
        return np.random.randint(spaces.action_counts, size=shape)


class Rule(Baseline):
    """A function from one raw observation to an action. If it has a parameter `mask`, it gets that too."""

    def __init__(self, spaces: Spaces, rule: str | Callable[..., Any]) -> None:
        super().__init__(spaces)
        try:
            self._function: Any = import_named(rule) if isinstance(rule, str) else rule
            self._takes_mask = "mask" in inspect.signature(self._function).parameters
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f'rule: {rule} should be a function, as "my_module:my_rule": {error}') from error

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        spaces, masks = self.spaces, observations.get("action_mask")
        tensors = split_parts(spaces, {key: torch.tensor(it) for key, it in observations.items()})
        actions = []
        for row in range(len(first)):
            parts = {path: it[row].numpy() for path, it in tensors.items()}
            mask = None if masks is None else masks[row]
            observation = _nested(spaces.observation_space, (), parts, mask)
            action = self._function(observation, **{"mask": mask} if self._takes_mask else {})
            actions.append(self._checked(action))
        return encode_actions(spaces, torch.tensor(np.array(actions))).numpy()

    def _checked(self, action: Any) -> Array:
        """Numbers beyond their bounds are clipped later, as an agent's are."""
        space: Any = self.spaces.action_space
        try:
            numbers = np.asarray(action, np.float64).reshape(space.shape)
            is_choice = isinstance(space, gym.Box) or (
                (numbers % 1 == 0).all() and numbers.astype(space.dtype) in space
            )
            if np.isfinite(numbers).all() and is_choice:
                return numbers
        except (TypeError, ValueError):
            pass
        raise UserError(f"rule: it has returned {action!r}, which is no action in {space}")


def _nested(space: Any, path: tuple[Any, ...], parts: dict[Any, Array], mask: Any) -> Any:
    if isinstance(space, gym.Dict):
        return {key: _nested(it, (*path, key), parts, mask) for key, it in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(_nested(it, (*path, index), parts, mask) for index, it in enumerate(space))
    part = parts.get(path, mask)  # a mask among the observations is no part of them
    return int(part) if isinstance(space, gym.Discrete) else part.astype(space.dtype)
