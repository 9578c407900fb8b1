"""Describes an environment to transforms, by its own names, shapes and types."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import data as specs
from torchrl.envs import EnvBase

from rlplug.contracts.spaces import Spaces
from rlplug.contracts.specs import to_spec
from rlplug.system.errors import UserError

KEY = "env.transforms"


def entry_names(spaces: Spaces) -> dict[tuple[Any, ...], tuple[str, ...]]:
    """The key of each part. As in TorchRL, a lone one is "observation" or, if it is an image, "pixels"."""
    lone = "pixels" if spaces.has_images else "observation"
    return {path: tuple(map(str, path)) or (lone,) for path, _ in spaces.leaves}


class StandIn(EnvBase):
    """The parent that transforms ask for specs. They are given its steps, and may not take any."""

    def __init__(self, spaces: Spaces, rows: int) -> None:
        super().__init__(batch_size=[rows])
        names, observations = entry_names(spaces), specs.Composite()
        for path, leaf in spaces.leaves:
            observations[names[path]] = to_spec(leaf)
        self.observation_spec = observations.expand(rows)
        action = to_spec(spaces.action_space)
        self.action_spec = action.expand(rows, *action.shape)
        self.reward_spec = specs.Unbounded((rows, 1))
        flags = {
            key: specs.Categorical(2, (rows, 1), dtype=torch.bool)
            for key in ("done", "terminated", "truncated")
        }
        self.done_spec = specs.Composite(flags, shape=[rows])

    def _step(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        raise UserError(
            "a transform steps or resets the environment itself, which a saved agent could not do. "
            "Use a wrapper for that.",
            KEY,
        )

    _reset = _step

    def _set_seed(self, seed: int | None) -> None:
        """It draws nothing."""
