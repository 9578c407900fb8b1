"""A TorchRL storage that takes segments and gives n-step transitions."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Storage

from rlplug import Array, Setup
from rlplug_buffers import UniformSettings
from rlplug_buffers.columns import FrameColumn, PairColumn, write_ring
from rlplug_buffers.placement import allocator


class TransitionStorage(Storage):
    """Keeps the latest `capacity` steps. An index is a slot in the ring.

    A transition spans the algorithm's `n_step` steps, or fewer where its episode or the stored data ends.
    It has "steps_to_next_obs", and under "next" the discounted sum of rewards and the last step's flags.
    `get` gives the same locked TensorDict for each size, refilled.
    """

    def __init__(self, settings: UniformSettings, setup: Setup) -> None:
        super().__init__(settings.capacity)
        spaces, capacity = setup.spaces, settings.capacity
        self.spaces, self.stride = spaces, setup.recipe.env.settings.num_envs
        self.total = 0
        """How many transitions have ever been added."""
        self._window = np.arange(getattr(setup.settings, "n_step", 1))
        self._discounts = (setup.settings.gamma**self._window).astype(np.float32)
        self._device = setup.team.device if settings.storage == "device" else "cpu"
        allocate = allocator(settings, setup.team.device)
        self._columns: dict[str, FrameColumn | PairColumn] = {
            key: FrameColumn(field.shape, spaces.frame_stack, capacity, self.stride, allocate)
            if field.is_image
            else PairColumn(field.shape, capacity, allocate)
            for key, field in spaces.observations.items()
        }
        self._fields: dict[Any, Array] = {
            "action": np.zeros((capacity, *spaces.action.shape), spaces.action.dtype),
            ("next", "reward"): np.zeros((capacity, 1), np.float32),
            ("next", "terminated"): np.zeros((capacity, 1), bool),
            ("next", "done"): np.zeros((capacity, 1), bool),
        }
        self._outputs: dict[int, tuple[TensorDictBase, dict[Any, Any]]] = {}

    def __len__(self) -> int:
        return min(self.total, self.max_size)

    def append(self, segment: TensorDictBase) -> Array:
        """Takes a collector's batch [environments, time] that continues the last. Returns its slots."""
        follows_end = segment["is_init"].numpy(force=True)[..., 0]
        if self.total == 0:
            follows_end = follows_end | (np.arange(segment.shape[1]) == 0)
        for key, column in self._columns.items():
            column.write(self.total, segment[key], segment["next", key], follows_end)
        for key, ring in self._fields.items():
            write_ring(
                ring, self.total, segment[key].numpy(force=True).swapaxes(0, 1).reshape(-1, *ring.shape[1:])
            )
        first, self.total = self.total, self.total + follows_end.size
        return np.arange(max(first, self.total - self.max_size), self.total) % self.max_size

    def get(self, index: Any) -> TensorDictBase:
        slots = np.asarray(index).reshape(-1)
        batch, out = self._outputs.get(len(slots)) or self._make_output(len(slots))
        newest = self.total - 1
        first = last = newest - (newest - slots) % self.max_size
        rewards, last_slots = self._fields["next", "reward"], slots
        if len(self._window) == 1:
            rewards.take(slots, 0, out["next", "reward"])
        else:
            numbers = first[:, None] + self._window * self.stride
            window = numbers % self.max_size
            ends = self._fields["next", "done"][window, 0] | (numbers + self.stride > newest)
            ends[:, -1] = True
            further = ends.argmax(1)
            out["next", "reward"][:, 0] = (
                np.where(self._window <= further[:, None], rewards[window, 0], 0) @ self._discounts
            )
            out["steps_to_next_obs"][:, 0] = further + 1
            last = first + further * self.stride
            last_slots = last % self.max_size
        self._fields["action"].take(slots, 0, out["action"])
        for key in (("next", "terminated"), ("next", "done")):
            self._fields[key].take(last_slots, 0, out[key])
        out["index"][:] = slots
        for name, column in self._columns.items():
            column.read(first, False, out[name])
            column.read(last, True, out["next", name])
        return batch

    def _make_output(self, size: int) -> tuple[TensorDictBase, dict[Any, Any]]:
        arrays = {key: np.zeros((size, *ring.shape[1:]), ring.dtype) for key, ring in self._fields.items()}
        arrays["steps_to_next_obs"] = np.ones((size, 1), np.float32)
        arrays["index"] = np.zeros(size, np.int64)
        arrays["priority_weight"] = np.ones(size, np.float32)
        observations = {
            key: torch.from_numpy(np.zeros((size, *field.shape), field.dtype)).to(self._device)
            for name, field in self.spaces.observations.items()
            for key in (name, ("next", name))
        }
        batch = TensorDict(
            {key: torch.from_numpy(array) for key, array in arrays.items()} | observations, [size]
        )
        self._outputs[size] = batch.lock_(), arrays | observations
        return self._outputs[size]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise TypeError("Transitions share frames, so they can only be appended, in whole segments")

    def contains(self, item: int) -> bool:
        return 0 <= item < len(self)

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": self.total,
            "fields": [torch.tensor(ring[: len(self)]) for ring in self._fields.values()],
            "columns": {key: column.state_dict(self.total) for key, column in self._columns.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.total = state_dict["total"]
        for ring, saved in zip(self._fields.values(), state_dict["fields"], strict=True):
            write_ring(ring, 0, saved.numpy())
        for key, column in self._columns.items():
            column.load_state_dict(state_dict["columns"][key])

    def _empty(self) -> None:
        self.total = 0
