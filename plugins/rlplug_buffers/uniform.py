from math import prod
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import RandomSampler, ReplayBuffer

from rlplug import Setup, UserError
from rlplug_buffers import UniformSettings
from rlplug_buffers.placement import require_room
from rlplug_buffers.storage import TransitionStorage


class UniformBuffer(ReplayBuffer):
    """`extend` and `sample` go straight to the storage and the sampler.

    TorchRL's own versions, with their locks and their writer, cost more than a small network's update.
    """

    BOOKKEEPING_BYTES = 7
    """For each transition, besides its observations and its action."""
    replays_memory = True

    def __init__(
        self, settings: UniformSettings, setup: Setup, sampler: Any = None, keeps_all: bool = False
    ) -> None:
        self.transitions = TransitionStorage(settings, setup, keeps_all)
        has_memory = setup.memory_size and not keeps_all
        self._sequence_steps = dict(setup.settings).get("sequence_steps", 1) if has_memory else 0
        super().__init__(
            storage=self.transitions, sampler=sampler or RandomSampler(), collate_fn=lambda batch: batch
        )

    @classmethod
    def check_resources(cls, settings: UniformSettings, setup: Setup) -> int:
        steps = dict(setup.settings).get("sequence_steps", 1) * setup.recipe.env.settings.num_envs
        if setup.memory_size and settings.capacity < steps:
            raise UserError(f"should hold a sequence of each environment, {steps:,} steps", "buffer.capacity")
        return require_room(settings, setup, cls.bytes_besides_observations(setup))

    @classmethod
    def bytes_besides_observations(cls, setup: Setup) -> int:
        parts = sum(prod(it.shape) * np.dtype(it.dtype).itemsize for it in setup.spaces.parts.values())
        states = 4 * 8 * setup.memory_size  # of an actor's and a critic's LSTM, before and after the step
        return cls.BOOKKEEPING_BYTES + 8 * prod(setup.spaces.action.shape) + 2 * parts + states

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        if len(self._transform):
            data = self._transform.inv(data.clone())
        slots = torch.from_numpy(self.transitions.append(data))
        self._sampler.extend(slots)
        return slots

    def sample(self, batch_size: int, return_info: bool = False) -> Any:
        """The result is refilled by the next call. Its "index" is what `update_priority` takes."""
        if not len(self.transitions):
            raise RuntimeError("Cannot sample from an empty buffer")
        steps = min(self._sequence_steps, len(self.transitions) // self.transitions.stride)
        slots, info = self._sampler.sample(self.transitions, -(-batch_size // (steps or 1)))
        if steps:
            slots = self.transitions.sequences_from(np.asarray(slots), steps)
            info = {key: value[:, None] for key, value in info.items()}
        batch = self.transitions.get(slots)
        for key, value in info.items():
            batch[key].copy_(value)
        if len(self._transform):
            batch = self._transform(batch.clone())
        return (batch, info | {"index": slots}) if return_info else batch

    def update_priority(self, index: torch.Tensor, priority: torch.Tensor) -> None:
        """A uniform buffer has none, and algorithms need not ask which kind they have."""
