"""The model of a finite Markov decision process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlplug.spaces import Array


@dataclass(frozen=True, kw_only=True)
class TransitionTable:
    """The outcomes of action `a` in state `s` are rows `offsets[s * actions + a]` up to the next offset.

    An action with no rows is not allowed there, and a state with no allowed action is terminal.
    """

    actions: int
    offsets: Array
    next_states: Array
    probabilities: Array
    rewards: Array
    ends: Array
    """Whether a row terminates the episode."""
    starts: Array
    """The probability that an episode begins in each state."""
    time_limit: int | None = None
    state_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None
    grid: tuple[int, int] | None = None
    """Rows and columns, if the states lie on a grid in reading order."""
    features: Array | None = None
    """[states, features], for a task that comes with its own."""

    @property
    def states(self) -> int:
        return len(self.starts)

    @property
    def allowed(self) -> Array:
        """[states, actions]"""
        return (self.offsets[1:] > self.offsets[:-1]).reshape(-1, self.actions)

    @property
    def is_terminal(self) -> Array:
        return np.diff(self.offsets[:: self.actions]) == 0

    @classmethod
    def from_columns(cls, columns: Sequence[Any], actions: int, starts: Array, **more: Any) -> Self:
        """From the state, action, next state, probability, reward and end of each row, in any order.

        A row also ends the episode if it leads to a terminal state.
        """
        types = np.int64, np.int64, np.int32, np.float64, np.float64, np.bool_
        arrays: list[Any] = [np.asarray(column, kind) for column, kind in zip(columns, types, strict=True)]
        state, action, next_state, probability, reward, ends = arrays
        pairs = state * actions + action
        counts = np.bincount(pairs, minlength=len(starts) * actions)
        order = slice(None) if (pairs[1:] >= pairs[:-1]).all() else pairs.argsort(kind="stable")
        is_terminal: Any = ~counts.reshape(-1, actions).any(1)
        return cls(
            actions=actions,
            offsets=np.concatenate([[0], counts.cumsum()]),
            next_states=np.ascontiguousarray(next_state[order]),
            probabilities=np.ascontiguousarray(probability[order]),
            rewards=np.ascontiguousarray(reward[order]),
            ends=(ends | is_terminal[next_state])[order],
            starts=np.asarray(starts, np.float64) / np.sum(starts),
            **more,
        )
