"""Compiled rules for a finite decision process: a known one, or one that is counted from experience."""

import random
import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from rlplug import Agent, Array, Spaces, TransitionTable
from rlplug.kit import generator, kernel, uniform
from rlplug_search.worlds import World

BASE_SAMPLES = 16


class Table(NamedTuple):
    """The outcomes of a state and an action are a linked list of rows."""

    here: Array
    """[1]: the working state."""
    rng: Array
    unknown: Array
    """[2]: an action with a total weight below the first ends a simulation, and earns the second."""
    allowed: Array
    """[states, actions], like the next two."""
    heads: Array
    totals: Array
    base: Array
    """[states, samples] of the base policy's action, with -1 for any at random."""
    links: Array
    """[rows], like the rest. The last row of a list has -1."""
    next_states: Array
    weights: Array
    rewards: Array
    ends: Array


ROWS = Table._fields[Table._fields.index("links") :]


@kernel
def load(table: Table, roots: Array, tree: int) -> int:
    table.here[0] = roots[tree]
    return 0


@kernel
def play(table: Table, move: int) -> tuple[float, int, int]:
    row, total = table.heads[table.here[0], move], table.totals[table.here[0], move]
    if total < table.unknown[0]:
        return table.unknown[1], -1, -1
    left = uniform(table.rng) * total - table.weights[row]
    while left >= 0 and table.links[row] >= 0:
        row = table.links[row]
        left -= table.weights[row]
    table.here[0] = table.next_states[row]
    return table.rewards[row], -int(table.ends[row]), 2 * table.here[0] + table.ends[row]


@kernel
def moves(table: Table, out: Array) -> int:
    count = 0
    for move in range(table.allowed.shape[1]):
        out[count] = move
        count += table.allowed[table.here[0], move]
    return count


@kernel
def pick(table: Table, rng: Array) -> int:
    move = table.base[table.here[0], int(uniform(rng) * table.base.shape[1])]
    while move < 0 or not table.allowed[table.here[0], move]:
        move = int(uniform(rng) * table.allowed.shape[1])
    return move


class TableWorld(World):
    """Roots are the numbers of states. Without a `known` table it begins empty, and is told what happens."""

    def __init__(
        self, spaces: Spaces, states: int, base: Agent | None, known: TransitionTable | None
    ) -> None:
        self.spaces, self.base, self.row_count = spaces, base, 0
        self.width = actions = spaces.action_counts[0]
        pairs = np.ones((states, actions), bool), np.full((states, actions), -1), np.zeros((states, actions))
        types = np.int64, np.int64, np.float64, np.float64, np.bool_
        rows = [np.zeros(1, kind) for kind in types]
        if known is not None:
            links = np.arange(1, len(known.rewards) + 1)
            links[known.offsets[1:][known.allowed.ravel()] - 1] = -1
            rows = [links, known.next_states.astype(np.int64), known.probabilities, known.rewards, known.ends]
            pairs = known.allowed, known.offsets[:-1].reshape(states, actions), known.allowed.astype(float)
        samples = np.full((states, 1 if base is None or base.deterministic else BASE_SAMPLES), -1)
        table = Table(np.zeros(1, np.int64), generator(0), np.array([0.5, 0]), *pairs, samples, *rows)
        super().__init__(sys.modules[__name__], table)
        for state in np.flatnonzero(~known.is_terminal).tolist() if known is not None and base else ():
            self._ask_base(state)

    def make_roots(self, count: int) -> Array:
        return np.zeros(count, np.int64)

    def see(self, state: int, mask: Array | None) -> None:
        if mask is not None:
            self.work.allowed[state] = mask
        if self.base and self.work.base[state, 0] < 0:
            self._ask_base(state)

    def count(self, state: int, action: int, next_state: int, reward: float, ends: bool) -> None:
        table = self.work
        row = table.heads[state, action]
        while row >= 0 and (table.next_states[row], table.ends[row]) != (next_state, ends):
            row = table.links[row]
        if row < 0:
            row, self.row_count = self.row_count, self.row_count + 1
            if row == len(table.links):
                longer = {name: np.pad(getattr(table, name), (0, row)) for name in ROWS}
                self.work = table = table._replace(**longer)
            table.links[row], table.heads[state, action] = table.heads[state, action], row
            table.next_states[row], table.ends[row] = next_state, ends
        table.weights[row] += 1
        table.totals[state, action] += 1
        table.rewards[row] += (reward - table.rewards[row]) / table.weights[row]

    def state_dict(self) -> dict[str, Any]:
        counted = ("allowed", "heads", "totals", *ROWS)
        return {name: torch.from_numpy(getattr(self.work, name)) for name in counted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        table = self.work._replace(**{name: state[name].numpy().copy() for name in self.state_dict()})
        # Compiled code checks no index, and a checkpoint may be damaged or someone else's.
        rows, is_listed = len(table.links), table.heads >= 0
        if (
            any(getattr(table, name).shape != (rows,) for name in ROWS)
            or {table.allowed.shape, table.heads.shape, table.totals.shape} != {self.work.allowed.shape}
            or not table.allowed.any(1).all()
            or not (table.heads.max() < rows and np.array_equal(is_listed, table.totals > 0))
            or not (table.links < np.maximum(np.arange(rows), 1)).all()
            or not 0 <= table.next_states.min() <= table.next_states.max() < len(table.allowed)
        ):
            raise ValueError("the counts are not those of this environment")
        self.work, self.row_count = table, int(np.count_nonzero(table.weights))
        # The base policy's actions are asked for again, since it may be another now.
        met = np.union1d(is_listed.any(1).nonzero()[0], table.next_states[: self.row_count])
        for state in met.tolist() if self.base else ():
            self.see(state, None)

    def _ask_base(self, state: int) -> None:
        assert self.base is not None
        own, theirs = self.spaces, self.base.spaces
        observation: Any = state + int(getattr(theirs.observation_space, "start", 0))
        mask, order = self.work.allowed[state], np.arange(self.width)
        if (
            own.state_names and own.action_names and theirs.action_names
        ):  # its file may have had another order
            observation = own.state_names[state]
            order = np.array([own.action_names.index(name) for name in theirs.action_names])
        generators = random.getstate(), torch.get_rng_state()
        for sample in range(self.work.base.shape[1]):
            random.seed(seed := state * BASE_SAMPLES + sample)  # so that a resumed run gets the same answers
            torch.default_generator.manual_seed(seed)
            self.base.reset()
            action = self.base.act(observation, mask=mask[order] if theirs.masked else None)
            self.work.base[state, sample] = order[action - int(getattr(theirs.action_space, "start", 0))]
        random.setstate(generators[0])
        torch.set_rng_state(generators[1])
