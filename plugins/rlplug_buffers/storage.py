"""A TorchRL storage that takes segments and gives n-step transitions."""

from math import prod
from typing import Any
from uuid import uuid4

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
    `get` gives the same locked TensorDict for each shape of index, refilled. With `keeps_all` it also has
    the other keys of a segment: "is_init", recurrent state and what the policy stored.

    So it has if the network has a memory. An index is then [sequences, time], and under "next" is the state
    that each next observation met, and "is_resumed" where that does not follow from the step before.
    """

    def __init__(self, settings: UniformSettings, setup: Setup, keeps_all: bool = False) -> None:
        super().__init__(settings.capacity)
        spaces, capacity = setup.spaces, settings.capacity
        self.spaces, self.stride = spaces, setup.recipe.env.settings.num_envs
        self._keeps_all = keeps_all or bool(setup.memory_size)
        self._name = uuid4().hex
        """Tells its blocks from those of an earlier buffer in the same run folder."""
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
        self._after = ["terminated", "done"]
        for name, field in spaces.fields.items():
            if name not in self._columns:  # the parts, and any mask
                self._after.append(name)
                for key in (name, ("next", name)):
                    self._fields[key] = np.zeros((capacity, *field.shape), field.dtype)
        self._before = [key for key in self._fields if isinstance(key, str)]
        self._memories: list[str] = []
        self._sources: tuple[TensorDictBase, dict[Any, Any]] | None = None
        self._outputs: dict[tuple[int, ...], tuple[TensorDictBase, dict[Any, Any]]] = {}

    def __len__(self) -> int:
        return min(self.total, self.max_size)

    def append(self, segment: TensorDictBase) -> Array:
        """Takes a collector's batch [environments, time] that continues the last. Returns its slots."""
        arrays = self._arrays(segment)
        follows_end = arrays["is_init"][..., 0]
        if self.total and follows_end[:, 0].any():
            # An episode that was given up is cut there, so that no window reaches into the next.
            previous = np.arange(self.total - self.stride, self.total)[-self.max_size :]
            self._fields["next", "done"][previous % self.max_size, 0] |= follows_end[-self.max_size :, 0]
        for key, column in self._columns.items():
            column.write(self.total, arrays[key], arrays["next", key], follows_end)
        for key, ring in self._fields.items():
            write_ring(ring, self.total, arrays[key].swapaxes(0, 1).reshape(-1, *ring.shape[1:]))
        first, self.total = self.total, self.total + follows_end.size
        return np.arange(max(first, self.total - self.max_size), self.total) % self.max_size

    def _arrays(self, segment: TensorDictBase) -> dict[Any, Any]:
        """A locked segment in main memory is refilled in place, and need not be searched again."""
        if self._sources is not None and self._sources[0] is segment:
            return self._sources[1]
        tensors = dict(segment.items(True, True))
        arrays = {key: tensor.numpy(force=True) for key, tensor in tensors.items()}
        if self._keeps_all:
            self._add_fields({key: it[0] for key, it in arrays.items() if isinstance(key, str)})
        if segment.is_locked and all(tensor.is_cpu for tensor in tensors.values()):
            self._sources = segment, arrays
        return arrays

    def _add_fields(self, examples: dict[str, Array]) -> None:
        for key, rows in examples.items():
            if key not in self._fields and key not in self._columns:
                self._fields[key] = np.zeros((self.max_size, *rows.shape[1:]), rows.dtype)
                (self._memories if key.endswith("_memory_after") else self._before).append(key)

    def get(self, index: Any) -> TensorDictBase:
        index = np.atleast_1d(index)
        slots = index.reshape(-1)
        batch, out = self._outputs.get(index.shape) or self._make_output(index.shape)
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
        for key in self._before:
            self._fields[key].take(slots, 0, out[key])
        for key in self._after:
            self._fields["next", key].take(last_slots, 0, out["next", key])
        for key in self._memories:
            self._fields[key].take(last_slots, 0, out["next", key])
        if self._memories:
            jumps = np.diff(last.reshape(index.shape), prepend=-2 * self.stride) != self.stride
            out["next", "is_resumed"][:] = jumps.reshape(-1, 1) | self._fields["is_init"][last_slots]
        out["index"][:] = slots
        for name, column in self._columns.items():
            column.read(first, False, out[name])
            column.read(last, True, out["next", name])
        return batch

    def next_of(self, numbers: Array, part: str) -> tuple[Array, torch.Tensor]:
        """One part of the next observations of these transitions, and their whole vectors."""
        vectors = torch.empty(
            len(numbers), *self.spaces.observations["observation"].shape, device=self._device
        )
        self._columns["observation"].read(numbers, True, vectors)
        return self._fields["next", part][numbers % self.max_size], vectors

    def sequences_from(self, slots: Array, steps: int) -> Array:
        """Slots [sequences, time] that begin at these, or as much earlier as they need to be whole."""
        newest = self.total - 1
        numbers = newest - (newest - slots) % self.max_size
        starts = numbers - np.maximum(steps - 1 - (newest - numbers) // self.stride, 0) * self.stride
        return (starts[:, None] + np.arange(steps) * self.stride) % self.max_size

    def _make_output(self, shape: tuple[int, ...]) -> tuple[TensorDictBase, dict[Any, Any]]:
        size = prod(shape)
        arrays = {key: np.zeros((size, *ring.shape[1:]), ring.dtype) for key, ring in self._fields.items()}
        for key in self._memories:
            arrays["next", key], arrays["next", "is_resumed"] = arrays.pop(key), np.zeros((size, 1), bool)
        arrays["steps_to_next_obs"] = np.ones((size, 1), np.float32)
        arrays["index"] = np.zeros(size, np.int64)
        arrays["priority_weight"] = np.ones(size, np.float32)
        observations = {
            key: torch.from_numpy(np.zeros((size, *field.shape), field.dtype)).to(self._device)
            for name, field in self.spaces.observations.items()
            for key in (name, ("next", name))
        }
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()} | observations
        batch = TensorDict({key: tensor.unflatten(0, shape) for key, tensor in tensors.items()}, shape)
        self._outputs[shape] = batch.lock_(), arrays | observations
        return self._outputs[shape]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise TypeError("Transitions share frames, so they can only be appended, in whole segments")

    def contains(self, item: int) -> bool:
        return 0 <= item < len(self)

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "total": self.total,
            "fields": {key: torch.tensor(ring[: len(self)]) for key, ring in self._fields.items()},
            "columns": {
                key: column.state_dict(f"{self._name} {key}", self.total)
                for key, column in self._columns.items()
            },
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._name, self.total = state_dict["name"], state_dict["total"]
        fields = {key: saved.numpy() for key, saved in state_dict["fields"].items()}
        self._add_fields(fields)
        for key, saved in fields.items():
            write_ring(self._fields[key], 0, saved)
        for key, column in self._columns.items():
            column.load_state_dict(state_dict["columns"][key])

    def _empty(self) -> None:
        self._name, self.total = uuid4().hex, 0
