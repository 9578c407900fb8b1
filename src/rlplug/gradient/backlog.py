"""Gathers small segments for the normalisers, whose update would otherwise cost more than the learning."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

MOST_STEPS = 2048
KEYS = ("observation", ("next", "reward"), "is_init")


class Backlog:
    """It gives up what it holds once that is an eighth of all steps so far, or `MOST_STEPS`."""

    def __init__(self) -> None:
        self._segments: list[list[Any]] = []
        self._source: tuple[Any, list[Any]] = None, []

    def add(self, batch: TensorDictBase, size: int, steps_so_far: int) -> TensorDictBase | None:
        """The steps that are now due, if any are. `size` counts those of the batch."""
        if batch is not self._source[0]:  # one that is refilled in place need not be searched again
            self._source = batch if batch.is_locked and batch["is_init"].is_cpu else None, _arrays(batch)
        self._segments.append([it.copy() for it in self._source[1]])
        if len(self._segments) * size < min(steps_so_far // 8, MOST_STEPS):
            return None
        columns, self._segments = zip(*self._segments, strict=True), []
        tensors = [torch.from_numpy(np.concatenate(it, 1)) for it in columns]
        return TensorDict(dict(zip(KEYS, tensors, strict=True)), tensors[0].shape[:2])

    def state_dict(self) -> list[Any]:
        """As few arrays, since a checkpoint is slow with many."""
        return [np.stack(it) for it in zip(*self._segments, strict=True)]

    def load_state_dict(self, state: list[Any]) -> None:
        self._segments = list(map(list, zip(*state, strict=True)))


def _arrays(batch: TensorDictBase) -> list[Any]:
    return [batch[key].numpy(force=True) for key in KEYS]
