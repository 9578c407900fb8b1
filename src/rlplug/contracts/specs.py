"""Between Gymnasium's spaces and TorchRL's specs, for one environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torchrl import data as specs

from rlplug.contracts.conversions import torch_type
from rlplug.system.errors import UserError


def to_spec(space: Any) -> Any:
    if isinstance(space, gym.MultiBinary):
        return specs.Binary(shape=space.shape)
    if isinstance(space, gym.Discrete) and not space.start:
        return specs.Categorical(int(space.n))
    if isinstance(space, gym.MultiDiscrete) and not space.start.any():
        return specs.MultiCategorical(torch.tensor(space.nvec))
    if isinstance(space, gym.Box):
        low, high = space.low, space.high
    else:
        low, high = (
            space.start,
            space.start + (space.n if isinstance(space, gym.Discrete) else space.nvec) - 1,
        )
    return specs.Bounded(torch.tensor(low), torch.tensor(high), space.shape, dtype=torch_type(space.dtype))


def to_space(spec: Any, is_action: bool = False) -> Any:
    if isinstance(spec, specs.Composite):
        return gym.Dict({key: to_space(inner) for key, inner in spec.items()})
    shape = tuple(spec.shape)
    if isinstance(spec, specs.Binary) or (isinstance(spec, specs.OneHot) and not is_action):
        return gym.MultiBinary(shape) if shape else gym.Discrete(2)
    if isinstance(spec, specs.MultiCategorical):
        return gym.MultiDiscrete(spec.nvec.cpu().numpy())
    if isinstance(spec, specs.Categorical):
        return gym.MultiDiscrete(np.full(shape, spec.n)) if spec.shape.numel() > 1 else gym.Discrete(spec.n)
    if isinstance(spec, specs.OneHot) and not isinstance(spec, specs.MultiOneHot) and len(shape) == 1:
        return gym.Discrete(spec.n)
    if isinstance(spec, specs.Bounded):
        sides = [side.expand(shape).cpu().numpy() for side in (spec.space.low, spec.space.high)]
        return gym.Box(np.minimum(*sides), np.maximum(*sides), dtype=sides[0].dtype)
    if isinstance(spec, specs.Unbounded):
        return (
            gym.Box(0, 255, shape, np.uint8) if spec.dtype == torch.uint8 else gym.Box(-np.inf, np.inf, shape)
        )
    raise UserError(f"has a {type(spec).__name__} spec, which rlplug cannot use")
