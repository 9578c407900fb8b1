"""Draws from a transition table, for compiled code."""

from typing import NamedTuple

import numpy as np

from rlplug import Array, TransitionTable
from rlplug.kit import kernel, uniform


class Model(NamedTuple):
    """A `TransitionTable` as numba takes it."""

    actions: int
    offsets: Array
    next_states: Array
    probabilities: Array
    rewards: Array
    ends: Array
    cumulative_starts: Array

    @classmethod
    def of(cls, table: TransitionTable, starts: Array | None = None) -> "Model":
        cumulative = np.cumsum(table.starts if starts is None else starts, dtype=np.float64)
        rows = table.next_states, table.probabilities, table.rewards, table.ends
        return cls(table.actions, table.offsets, *rows, cumulative / cumulative[-1])


@kernel
def draw(chances: Array, first: int, end: int, state: Array) -> int:
    """An index from `first` up to `end`. Rounding never leads to one whose chance is 0."""
    left, chosen = uniform(state), first
    for index in range(first, end):
        if chances[index] > 0:
            chosen, left = index, left - chances[index]
            if left < 0:
                break
    return chosen


@kernel
def draw_row(model: Model, state: int, action: int, random: Array) -> int:
    pair = state * model.actions + action
    return draw(model.probabilities, model.offsets[pair], model.offsets[pair + 1], random)


@kernel
def draw_start(model: Model, random: Array) -> int:
    point, low, high = uniform(random), 0, len(model.cumulative_starts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if model.cumulative_starts[middle] <= point else (low, middle)
    return low
