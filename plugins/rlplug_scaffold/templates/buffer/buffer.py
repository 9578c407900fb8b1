from typing import Any

import torch
from torchrl.data import RandomSampler

from rlplug import Setup
from rlplug_buffers.storage import TransitionStorage
from rlplug_buffers.uniform import UniformBuffer

from . import NewNameSettings


class NewestTooSampler(RandomSampler):
    """Combined experience replay (Zhang and Sutton, 2017)."""

    def __init__(self, newest: int) -> None:
        super().__init__()
        self.newest = newest

    def sample(self, storage: TransitionStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """The slots to replay. The dict may give each a "priority_weight"."""
        slots = torch.randint(len(storage), (batch_size,))
        count = min(self.newest, len(storage), batch_size)
        slots[:count] = torch.arange(storage.total - count, storage.total) % storage.max_size
        return slots, {}


class NewName(UniformBuffer):
    """The storage sees to n-step windows, shared frames and checkpoints. A sampler says what is replayed."""

    def __init__(self, settings: NewNameSettings, setup: Setup) -> None:
        super().__init__(settings, setup, NewestTooSampler(settings.newest))
