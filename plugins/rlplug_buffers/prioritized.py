"""Prioritized replay (Schaul et al., 2016), without TorchRL's C++ extension."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from rlplug import Array, Schedule, Setup, TrainingError
from rlplug_buffers import PrioritizedSettings, trees
from rlplug_buffers.storage import TransitionStorage
from rlplug_buffers.uniform import UniformBuffer


class PrioritySampler(Sampler):
    """Draws once from each of `batch_size` equal shares of the probability.

    A new transition gets the largest priority seen. Weights are divided by the largest in their batch.
    """

    arrays: list[Array]

    def __init__(self, settings: PrioritizedSettings, setup: Setup) -> None:
        super().__init__()
        self.settings, self.largest = settings, 1.0
        self._beta = Schedule(
            settings.beta, settings.beta_end, setup.recipe.run.horizon or 10 * settings.capacity
        )
        self._learners = setup.team.size
        self.began_at = 0
        """The run's step count when the buffer was empty, from which beta's schedule goes on."""

    @abstractmethod
    def _set(self, slots: Array, priorities: Array) -> None: ...

    @abstractmethod
    def _draw(self, quantiles: Array, count: int) -> tuple[Array, Array]:
        """The slots at these points of the distribution, and numbers proportional to their probabilities."""

    def sample(self, storage: TransitionStorage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        quantiles = (np.arange(batch_size) + torch.rand(batch_size, dtype=torch.float64).numpy()) / batch_size
        slots, masses = self._draw(quantiles, len(storage))
        weights = (masses.min() / masses) ** self._beta.at(self.began_at + storage.total * self._learners)
        return torch.from_numpy(slots), {"priority_weight": torch.from_numpy(weights)}

    def extend(self, index: Tensor) -> None:
        self._set(index.numpy(), np.full(len(index), self.largest))

    def update_priority(self, index: Tensor, priority: Tensor, *, storage: Any = None) -> None:
        slots = index.numpy(force=True).reshape(-1)
        priorities = (
            np.abs(priority.numpy(force=True).reshape(slots.shape), dtype=np.float64) + self.settings.epsilon
        )
        if not np.isfinite(largest := priorities.max()):
            raise TrainingError(
                f"A priority became {largest}. Look for NaN in the environment, or lower algorithm.lr."
            )
        if slots.min() < 0 or slots.max() >= self.settings.capacity:  # the compiled code checks no bounds
            raise IndexError(f"An index is outside a buffer of {self.settings.capacity}")
        self.largest = max(self.largest, float(largest))
        self._set(slots, priorities)

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self.largest, "arrays": [torch.tensor(array) for array in self.arrays]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.largest = state_dict["largest"]
        for array, saved in zip(self.arrays, state_dict["arrays"], strict=True):
            array[:] = saved.numpy()

    def dumps(self, path: Any) -> None:
        Path(path).mkdir(exist_ok=True)
        torch.save(self.state_dict(), Path(path, "sampler.pt"))

    def loads(self, path: Any) -> None:
        self.load_state_dict(torch.load(Path(path, "sampler.pt"), weights_only=True))

    def _empty(self) -> None:
        self.largest = 1.0
        for array in self.arrays:
            array.fill(0)


class ProportionalSampler(PrioritySampler):
    def __init__(self, settings: PrioritizedSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.tree = np.zeros(2 * settings.capacity)
        self.arrays = [self.tree]

    def _set(self, slots: Array, priorities: Array) -> None:
        trees.set_leaves(self.tree, slots, priorities**self.settings.alpha)

    def _draw(self, quantiles: Array, count: int) -> tuple[Array, Array]:
        slots = trees.find_leaves(self.tree, quantiles * self.tree[1])
        return slots, self.tree[slots + self.settings.capacity]


class RankSampler(PrioritySampler):
    """Ranks are exact, where the paper approximates them with a heap."""

    def __init__(self, settings: PrioritizedSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.nodes, self.keys = (
            np.zeros((settings.capacity + 2, 3), np.int32),
            np.zeros(settings.capacity + 1, np.float32),
        )
        self.arrays = [self.nodes, self.keys]
        self.cumulative = np.cumsum(np.arange(1.0, settings.capacity + 1) ** -settings.alpha)

    def _set(self, slots: Array, priorities: Array) -> None:
        trees.set_keys(self.nodes, self.keys, slots, priorities)

    def _draw(self, quantiles: Array, count: int) -> tuple[Array, Array]:
        ranks = self.cumulative[: count - 1].searchsorted(quantiles * self.cumulative[count - 1], "right")
        return trees.find_ranks(self.nodes, ranks), (ranks + 1.0) ** -self.settings.alpha


class PrioritizedBuffer(UniformBuffer):
    BOOKKEEPING_BYTES = UniformBuffer.BOOKKEEPING_BYTES + 24

    def __init__(self, settings: PrioritizedSettings, setup: Setup) -> None:
        sampler = RankSampler if settings.variant == "rank" else ProportionalSampler
        super().__init__(settings, setup, sampler(settings, setup))

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        self._sampler.update_priority(index, priority)

    def begin_at(self, steps: int) -> None:
        self._sampler.began_at = steps
