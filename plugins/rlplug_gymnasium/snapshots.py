"""Pickles environments, and notices when a pickle has silently dropped some of their state."""

import pickle
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv

MAX_BYTES = 200_000_000


def take(envs: list[Any]) -> bytes | None:
    bare = getattr(envs[0], "unwrapped", None)
    bare = bare.envs[0].unwrapped if isinstance(bare, SyncVectorEnv) else bare
    if isinstance(bare, EzPickle):  # as Box2D and MuJoCo, which keep only their arguments
        return None
    try:
        if len(cloudpickle.dumps(envs[0])) * len(envs) > MAX_BYTES:
            return None
        return cloudpickle.dumps((envs, list(map(plain_state, envs))))
    except Exception:
        return None


def restore(saved: Any) -> list[Any]:
    envs, expected = pickle.loads(saved)
    if list(map(plain_state, envs)) != expected:
        raise ValueError("The pickle has dropped state")
    return envs


def plain_state(env: Any, generators: bool = True) -> list[dict[str, Any]]:
    """The numbers, arrays and generators that an environment and its wrappers hold."""
    own = {}
    for key, value in vars(env).items():
        if generators and isinstance(value, np.random.Generator):
            own[key] = repr(value.bit_generator.state).encode()
        elif isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype != object:
            own[key] = np.asarray(value).tobytes()
    return [own, *(plain_state(env.env, generators) if env is not env.unwrapped else [])]
