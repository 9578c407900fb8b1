"""Seeds the spaces of an environment, whose `sample` has a generator that `reset` leaves alone."""

from copy import deepcopy
from typing import Any

import gymnasium


def seed_spaces(env: Any, seed: int) -> None:
    spaces: dict[int, gymnasium.Space[Any]] = {}
    while True:
        for name in ("observation_space", "action_space"):
            if name not in vars(env) and isinstance(
                shared := getattr(type(env), name, None), gymnasium.Space
            ):
                setattr(env, name, deepcopy(shared))  # or all copies, and evaluation, would share one stream
        spaces |= {id(it): it for it in vars(env).values() if isinstance(it, gymnasium.Space)}
        if not isinstance(env, gymnasium.Wrapper):
            break
        env = env.env
    for index, space in enumerate(spaces.values(), 1):
        space.seed(seed + (index << 32))  # the seed itself would repeat the draws of `np_random`
