"""TorchRL's own replay buffer, put together from a recipe."""

from math import prod
from typing import Any

import numpy as np
import torch
from torchrl.data import SliceSampler, TensorDictReplayBuffer
from torchrl.data.replay_buffers.samplers import SumSegmentTreeFp32
from torchrl.envs import Compose

from rlplug import Setup, UserError, as_table, find_named, usable_memory
from rlplug_buffers import TorchRLSettings


class TorchRLBuffer(TensorDictReplayBuffer):
    """A row is a transition or, for an algorithm that replays sequences, one environment's segment."""

    samples_sequences = None

    def __init__(self, settings: TorchRLSettings, setup: Setup) -> None:
        has_sequences = setup.recipe.algorithm.load().replays == "sequences"
        rows = (
            max(settings.capacity // setup.settings.segment_steps, 1) if has_sequences else settings.capacity
        )
        storage = find_named(settings.storage, "torchrl.data:Storage", "buffer.storage")
        sampler = find_named(settings.sampler, "torchrl.data.replay_buffers:Sampler", "buffer.sampler")
        if isinstance(sampler.func, type) and issubclass(sampler.func, SliceSampler):
            raise UserError(
                "needs episodes in consecutive rows, and a row here is a whole transition or sequence. "
                'For sequences from any step, use buffer.name = "sequence".',
                "buffer.sampler",
            )
        if "Prioritized" in sampler.func.__name__ and SumSegmentTreeFp32 is None:
            raise UserError(
                f"needs TorchRL's C++ extension, which was not built for torch {torch.__version__}. "
                'Use buffer.name = "prioritized", which needs none.',
                "buffer.sampler",
            )
        transforms = [
            find_named(it, "torchrl.envs:Transform", "buffer.transforms")() for it in settings.transforms
        ]
        super().__init__(
            storage=storage(max_size=rows),
            sampler=sampler(**{"max_capacity": rows} if sampler.takes("max_capacity") else {}),
            transform=Compose(*transforms),
        )

    @classmethod
    def check_resources(cls, settings: TorchRLSettings, setup: Setup) -> int:
        cls(settings, setup)
        each = sum(prod(it.shape) * np.dtype(it.dtype).itemsize for it in setup.spaces.fields.values())
        size = 2 * each * settings.capacity * setup.recipe.learners_per_node
        if "memmap" in as_table(settings.storage)["name"].lower():
            return 0
        if size > usable_memory():
            raise UserError(
                f"its transitions need {size / 1e9:,.1f} GB, more than this machine has. Lower it, or set "
                'buffer.storage = "LazyMemmapStorage".',
                "buffer.capacity",
            )
        return size

    def update_priority(self, index: torch.Tensor, priority: Any) -> None:
        super().update_priority(index, priority.cpu())
