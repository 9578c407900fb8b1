"""Replays runs of consecutive steps."""

from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import RandomSampler

from rlplug import Setup, UserError
from rlplug_buffers import UniformSettings
from rlplug_buffers.storage import TransitionStorage
from rlplug_buffers.uniform import UniformBuffer


class SequenceSampler(RandomSampler):
    """Slots [sequences, time]. A sequence may begin at any step, and runs on through an episode's end."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.offsets = np.arange(steps)

    def sample(self, storage: TransitionStorage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        offsets = self.offsets * storage.stride
        starts = torch.randint(storage.total - len(storage), storage.total - offsets[-1], (batch_size, 1))
        return (starts.numpy() + offsets) % storage.max_size, {}


class SequenceBuffer(UniformBuffer):
    """A sample is like a segment [sequences, `segment_steps`], with all that the policy stored in it."""

    samples_sequences = True

    def __init__(self, settings: UniformSettings, setup: Setup) -> None:
        super().__init__(settings, setup, SequenceSampler(setup.settings.segment_steps), keeps_all=True)

    @classmethod
    def check_resources(cls, settings: UniformSettings, setup: Setup) -> int:
        if settings.capacity < setup.segment_size:
            raise UserError(
                f"should hold at least one segment, which is {setup.segment_size:,} steps", "buffer.capacity"
            )
        return super().check_resources(settings, setup)

    @classmethod
    def bytes_besides_observations(cls, setup: Setup) -> int:
        """With a number for each choice of action."""
        numbers = sum(setup.spaces.action_counts or setup.spaces.action.shape)
        return super().bytes_besides_observations(setup) + 4 * numbers
