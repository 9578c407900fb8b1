"""Recorded episodes, and what a data plugin implements to read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlplug.contracts.spaces import Array, Arrays, Spaces

ELEMENTS_AT_ONCE = 2**24


class Experience:
    """Steps in the order of their episodes. An episode has one observation more than it has steps."""

    def __init__(
        self, observations: Arrays, actions: Array, rewards: Array | None, lengths: Array, terminated: Array
    ) -> None:
        """`lengths` and `terminated` have an entry for each episode. One that has not terminated was cut."""
        self.observations, self.actions, self.lengths = observations, actions, lengths
        self.has_rewards = rewards is not None
        self.rewards = np.zeros(len(actions), np.float32) if rewards is None else rewards.astype(np.float32)
        self.episodes = np.arange(len(lengths)).repeat(lengths)
        """Each step's."""
        self.is_first, self.is_last, self.terminated = np.zeros((3, len(actions)), bool)
        ends = lengths.cumsum()
        self.is_first[ends - lengths], self.is_last[ends - 1], self.terminated[ends - 1] = (
            True,
            True,
            terminated,
        )

    def __len__(self) -> int:
        return len(self.actions)

    def columns(self, steps: Array, has_next: bool = True) -> dict[Any, Array]:
        places = steps + self.episodes[steps]
        columns: dict[Any, Array] = {key: it[places] for key, it in self.observations.items()}
        columns["action"] = self.actions[steps]
        if has_next:
            columns |= {("next", key): it[places + 1] for key, it in self.observations.items()}
            outcomes = {"reward": self.rewards, "terminated": self.terminated, "done": self.is_last}
            columns |= {("next", key): it[steps][..., None] for key, it in outcomes.items()}
        return columns

    def steps(self, steps: Array) -> TensorDictBase:
        """As a collector's, in the shape of these indices."""
        columns = self.columns(steps) | {"is_init": self.is_first[steps][..., None]}
        columns["next", "truncated"] = columns["next", "done"] & ~columns["next", "terminated"]
        return TensorDict({key: torch.from_numpy(it) for key, it in columns.items()}, steps.shape)

    def segments(self, rows: int) -> Iterator[TensorDictBase]:
        """Dealt into equal rows, each cut at its end. The steps that are left over are the earliest."""
        lanes = np.arange(len(self) % rows, len(self)).reshape(rows, -1)
        length = max(ELEMENTS_AT_ONCE // (rows * sum(it[0].size for it in self.observations.values())), 1)
        for start in range(0, lanes.shape[1], length):
            segment = self.steps(lanes[:, start : start + length])
            segment["is_init"][:, 0] |= start == 0
            if start + length >= lanes.shape[1]:
                segment["next", "done"][:, -1] = True
                segment["next", "truncated"][:, -1] = ~segment["next", "terminated"][:, -1]
            yield segment


class DataSource(ABC):
    """Reads what a `[data]` table names. Its methods raise `UserError` for bad data."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def spaces(self) -> Spaces:
        """For a run that has no environment."""

    @abstractmethod
    def read(self, spaces: Spaces) -> Experience: ...
