"""The latest positions, in a TorchRL storage."""

from typing import Any
from uuid import uuid4

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import TensorStorage

from rlplug import Array

BLOCK = 16_384  # positions in one file of a checkpoint


class Window:
    def __init__(self, capacity: int, plane_sources: Array, move_sources: Array) -> None:
        self.capacity, self.added = capacity, 0
        self._name = uuid4().hex
        """In its blocks' names, since a window that starts anew in the same run counts from 0 again."""
        self._storage: Any = None
        self._planes, self._moves = torch.from_numpy(plane_sources), torch.from_numpy(move_sources)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def extend(self, positions: TensorDictBase) -> None:
        if count := min(len(positions), self.capacity):
            self._put(self.added, positions[-count:])
            self.added += count

    def sample(self, count: int) -> TensorDictBase:
        """Each position is under a symmetry of its own."""
        batch = self._storage.get(torch.randint(len(self), (count,)))
        symmetries = torch.randint(len(self._planes), (count,))
        batch["planes"] = batch["planes"].gather(1, self._planes[symmetries])
        for key in ("legal", "policy"):
            batch[key] = batch[key].gather(1, self._moves[symmetries])
        return batch

    def state_dict(self) -> dict[str, Any]:
        """In blocks that are named by the positions in them, so that a checkpoint writes only new ones."""
        oldest, blocks = self.added - len(self), []
        for start in range(oldest // BLOCK * BLOCK, self.added, BLOCK):
            first, end = max(start, oldest), min(start + BLOCK, self.added)
            for key, column in self._storage.get(slice(len(self))).items():
                for part_first, part_end in self._unbroken(first, end):
                    place = part_first % self.capacity
                    rows = column[place : place + part_end - part_first]
                    blocks.append(
                        {
                            "key": key,
                            "first": part_first,
                            f"block:{self._name} {key} {part_first} {part_end}": rows,
                        }
                    )
        return {"added": self.added, "name": self._name, "blocks": blocks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts: dict[int, dict[str, Any]] = {}
        for key, first, rows in (block.values() for block in state["blocks"]):
            parts.setdefault(first, {})[key] = rows
        for first, columns in parts.items():
            self._put(first, TensorDict(columns, [len(columns["value"])]))
        self.added, self._name = state["added"], state.get("name", self._name)

    def _put(self, first: int, positions: TensorDictBase) -> None:
        if self._storage is None:  # `LazyTensorStorage` would print a line of its own
            columns = {key: it.new_empty(self.capacity, *it.shape[1:]) for key, it in positions.items()}
            self._storage = TensorStorage(TensorDict(columns, [self.capacity]))
        self._storage.set((first + torch.arange(len(positions))) % self.capacity, positions)

    def _unbroken(self, first: int, end: int) -> list[tuple[int, int]]:
        """Splits a range where the storage wraps around, so that each part is a view and not a copy."""
        turn = min((first // self.capacity + 1) * self.capacity, end)
        return [(first, turn), (turn, end)][: 1 + (turn < end)]
