"""Policies to put beside an agent: random actions, and a user's rule."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym

from rlplug.contracts.agent import Agent
from rlplug.contracts.conversions import split_parts
from rlplug.contracts.environment import VectorEnv
from rlplug.contracts.space_parts import HashedText, PaddedSet, nest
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
        return self.spaces.actions.draw(len(first), observations.get("action_mask"))


class Rule(Baseline):
    """A function from one raw observation to an action. If it has a parameter `mask`, it gets that too."""

    def __init__(self, spaces: Spaces, rule: str | Callable[..., Any]) -> None:
        super().__init__(spaces)
        try:
            self._function: Any = import_named(rule) if isinstance(rule, str) else rule
            self._takes_mask = "mask" in inspect.signature(self._function).parameters
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f'rule: {rule} should be a function, as "my_module:my_rule": {error}') from error

    def watch(self, env: VectorEnv) -> None:
        self._env = env

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        masks, actions = observations.get("action_mask"), []
        for row, observation in enumerate(raw_observations(self._env, observations)):
            mask = None if masks is None else masks[row]
            action = self._function(observation, **{"mask": mask} if self._takes_mask else {})
            try:
                actions.append(self.spaces.actions.encode([action]))
            except (TypeError, ValueError, LookupError):
                space = self.spaces.action_space
                raise UserError(f"rule: it has returned {action!r}, which is no action in {space}") from None
        return np.concatenate(actions)


def raw_observations(env: VectorEnv, arrays: Arrays) -> Sequence[Any]:
    """What to act on next. Where the environment does not keep that, it is worked out from the arrays."""
    if (kept := env.raw_observations()) is not None:
        return deepcopy(kept)  # a rule may write to its argument
    spaces = env.spaces
    if any(isinstance(leaf, HashedText | PaddedSet) for _, leaf in spaces.leaves):
        raise UserError("hands over text and sets only as numbers. Set it to false.", "env.subprocess")
    tensors = split_parts(spaces, {key: torch.tensor(it) for key, it in arrays.items()})
    columns = {
        path: tensors[path].tolist()
        if isinstance(leaf, gym.Discrete)
        else tensors[path].numpy().astype(leaf.dtype)
        for path, leaf in spaces.leaves
    }
    rows = [{path: it[row] for path, it in columns.items()} for row in range(env.num_envs)]
    return [nest(spaces.observation_space, it) for it in rows]
