"""The model of a finite Markov decision process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlplug.contracts.spaces import Array
from rlplug.system.errors import UserError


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

        A row also ends the episode if it leads to a terminal state. Raises `UserError` for a bad table.
        """
        types = np.int64, np.int64, np.int32, np.float64, np.float64, np.bool_
        arrays: list[Any] = [np.asarray(column, kind) for column, kind in zip(columns, types, strict=True)]
        state, action, next_state, probability, reward, ends = arrays
        if len(wrong := next_state[(next_state < 0) | (next_state >= len(starts))]):
            raise UserError(f"the next state {wrong[0]} is not among the {len(starts)} states")
        if not ((probability >= 0).all() and np.isfinite(reward).all()):
            raise UserError("a probability is negative, or a reward is not finite")
        pairs = state * actions + action
        counts = np.bincount(pairs, minlength=len(starts) * actions)
        order = slice(None) if (pairs[1:] >= pairs[:-1]).all() else pairs.argsort(kind="stable")
        is_terminal: Any = ~counts.reshape(-1, actions).any(1)
        if not np.min(starts) >= 0 < np.sum(starts) or np.any(starts[is_terminal]):
            raise UserError(
                "episodes should begin, with probabilities of 0 or more, in states that have actions"
            )
        sums = np.bincount(pairs, probability, len(counts))
        if len(wrong := np.flatnonzero((counts > 0) & (abs(sums - 1) > 1e-5))):
            places = zip(("state_names", "action_names"), divmod(int(wrong[0]), actions), strict=True)
            named = [more[key][index] if more.get(key) else index for key, index in places]
            pair = f"state {named[0]!r} and action {named[1]!r}"
            raise UserError(f"the probabilities of {pair} sum to {sums[wrong[0]]:.6g}, not 1")
        probability = probability / sums[pairs]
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
