"""Random numbers and draws from a transition table, for compiled code. Their state is one integer."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

from rlplug import Array, TransitionTable

# Reference counts, and copying tuples of arrays at each call, would cost far more than the arithmetic.
# Such code cannot allocate.
OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = njit(cache=True, **OPTIONS)
# Only for other compiled code to call. Wrappers for Python would take most of the time to compile.
inner = register_jitable(**OPTIONS)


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


def generator(seed: int) -> Array:
    return np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)


@kernel
def uniform(state: Array) -> float:
    """From 0 up to 1, by SplitMix64."""
    mixed = np.uint64(state[0]) + np.uint64(0x9E3779B97F4A7C15)
    state[0] = np.int64(mixed)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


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
