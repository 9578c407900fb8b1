"""Copies a Gymnasium environment in mid-episode, for agents that plan."""

import io
import pickle
import random
from copy import deepcopy
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlplug import Array, UserError
from rlplug_gymnasium.copies import find_mask
from rlplug_gymnasium.film import Film
from rlplug_gymnasium.snapshots import plain_state

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Fork:
    """A `Simulator`. Its random generators are new ones, or a plan would know the episode's future."""

    def __init__(self, env: gymnasium.Env[Any, Any], is_masked: bool = False) -> None:
        env, self._is_masked = env.env if isinstance(env, Film) else env, is_masked
        self._shared: list[Any] = []
        self._places: dict[int, tuple[int, Any]] = {}
        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file)
        pickler.persistent_id = self._share
        env.unwrapped.np_random  # noqa: B018 (made on first use, and then from the clock)
        try:
            pickler.dump(env)
            self._pickled = file.getvalue()
            self.rewind()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise UserError(f"cannot be pickled, which planning needs: {problem}", "env.id") from error
        is_whole = plain_state(self._env, generators=False) == plain_state(env, generators=False)
        if isinstance(env.unwrapped, gymnasium.utils.EzPickle) or not is_whole:
            raise UserError("loses its state when it is pickled, so no agent can plan in it", "env.id")

    def rewind(self) -> None:
        unpickler = _Unpickler(io.BytesIO(self._pickled))
        unpickler.shared = self._shared
        self._env = unpickler.load()

    def step(self, action: Any) -> tuple[Any, float, bool, Array | None]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        mask = find_mask(self._env, observation, info) if self._is_masked else None
        return observation, float(reward), bool(terminated or truncated), mask

    def _share(self, value: Any) -> int | None:
        """Generators are replaced once, and then shared between the copies, as is what never changes."""
        if id(value) in self._places:  # two references to one generator must stay one
            return self._places[id(value)][0]
        original = value
        if isinstance(value, GENERATORS):
            make: Any = np.random.default_rng if isinstance(value, np.random.Generator) else type(value)
            value = make(random.getrandbits(32))
        elif isinstance(value, torch.Generator):
            value = torch.Generator(value.device).manual_seed(random.getrandbits(32))
        elif isinstance(value, gymnasium.Space):  # which holds a generator of its own
            (value := deepcopy(value)).seed(random.getrandbits(31))
        elif not isinstance(value, EnvSpec | type) and not str(type(value).__module__).startswith("pygame"):
            return None
        self._places[id(original)] = len(self._shared), original
        self._shared.append(value)
        return len(self._shared) - 1


class _Unpickler(pickle.Unpickler):
    shared: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.shared[index]
