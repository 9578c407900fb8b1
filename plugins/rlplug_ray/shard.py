"""One parameter server."""

from typing import Any

import torch

from rlplug import Array, OptimizerState, optimizer_step


class Shard:
    """Holds a slice of each optimiser, and applies gradients in the order that they arrive."""

    def __init__(self, max_staleness: int) -> None:
        torch.set_num_threads(1)
        self.max_staleness = max_staleness

    def load(self, states: list[list[Array]], settings: list[Any], updates: int) -> None:
        self.states = [OptimizerState(*map(torch.tensor, state)) for state in states]
        self.settings, self.updates = settings, updates

    def dump(self, whole: bool) -> tuple[list[list[Array]], int]:
        """Each optimiser's state or, unless `whole`, just its weights."""
        return [[it.numpy() for it in state[: None if whole else 1]] for state in self.states], self.updates

    def push(
        self, objective: int, gradient: Array | None, lr: float, version: int
    ) -> tuple[Array, int, bool]:
        """`version` is the count of updates in the weights that gave the gradient.

        Returns the weights, their count of updates, and whether the gradient was too stale.
        """
        state = self.states[objective]
        is_stale = gradient is not None and self.updates - version > self.max_staleness
        if gradient is not None and not is_stale:
            optimizer_step(state, torch.tensor(gradient), torch.tensor(lr), self.settings[objective])
            self.updates += objective == 0  # further objectives learn from the same minibatches
        return state.weights.numpy(), self.updates, is_stale
