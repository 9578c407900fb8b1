"""A first look at an environment: whether it keeps to its API, and what its observations are like."""

from contextlib import closing
from copy import copy

import numpy as np

from rlplug.environment import EnvironmentSource, VectorEnv
from rlplug.errors import TrainingError, UserError
from rlplug.machine import seed_globally
from rlplug.setup import private_randomness
from rlplug.spaces import Array

# A number that moves by less than this share of its size keeps under 10 of float32's 24 bits for it.
SMALL_CHANGE = 2.0**-14


def try_out(source: EnvironmentSource, finds_origin: bool = False) -> tuple[VectorEnv, Array | None]:
    """One environment, closed again, and any `origin` that its spaces need."""
    try:
        with private_randomness():
            seed_globally(0)
            with closing(source.make(1, cores=1, training=True)) as env:
                seen = _first_step(env, 0)
                return env, _origin(env, seen) if finds_origin and len(seen) else None
    except TrainingError as error:
        raise UserError(str(error)) from error


def _first_step(env: VectorEnv, seed: int) -> Array:
    """The vectors before and after it."""
    actions = np.zeros((env.num_envs, *env.spaces.action.shape), env.spaces.action.dtype)
    first = {key: array.copy() for key, array in env.restart(seed).items()}
    step = env.step_arrays(first["action_mask"].argmax(-1) if "action_mask" in first else actions)
    env.take_episodes()
    vectors = [it["observation"] for it in (first, step.observation) if "observation" in it]
    return np.concatenate(vectors or [np.zeros(0)], dtype=np.float64)


def _origin(env: VectorEnv, seen: Array) -> Array | None:
    """For the elements that change little beside their size, such as a clock's seconds since 1970."""
    limit = abs(seen[0]) * SMALL_CHANGE
    guess = np.where((np.ptp(seen, 0) < limit) & (abs(seen[0]) < 2.0**63), seen[0], 0)
    if not guess.any():
        return None
    plain, shifted = copy(env.spaces), copy(env.spaces)
    shifted.origin = guess
    env.follow_spaces(shifted)
    rests = np.concatenate([_first_step(env, seed) for seed in (0, 1)])
    env.follow_spaces(plain)
    is_needed = (abs(rests).max(0) < limit) & ((np.ptp(rests, 0) > 0) | (limit >= 1))
    return origin if (origin := np.where(is_needed, guess, 0)).any() else None
