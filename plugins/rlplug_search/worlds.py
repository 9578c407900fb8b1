"""Where a search takes place: the rules that `drivers` calls, and the roots that they start from."""

import random
import zlib
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any

import numpy as np

from rlplug import Agent, Array, Simulator, Spaces, UserError
from rlplug_search.drivers import drivers
from rlplug_search.games.game import Game, Position, checked_moves, checked_player

MOST_CHOICES = 10_000
Outcome = tuple[float, int, int]


class World:
    """By default it is its own rules, in Python, and its own working state."""

    width: int
    """Moves are numbered from 0 up to this."""
    is_game = False
    """In a game, returns are known to lie from -1 to 1."""

    def __init__(self, rules: Any = None, work: Any = None) -> None:
        self.rules: Any = rules or type(self)
        self.work: Any = self if work is None else work
        self.drivers = drivers(self.rules)  # type: ignore[arg-type]

    def make_roots(self, count: int) -> Any:
        return [None] * count

    def root(self, start: Any) -> Any:
        """What `roots` holds for something to search from."""
        return start

    def action(self, move: int) -> Any:
        """The row of an array of actions."""
        return move

    def moves(self, out: Array) -> int:
        moves = self._legal()
        out[: len(moves)] = moves
        return len(moves)

    def _legal(self) -> Any:
        raise NotImplementedError


class CompiledWorld(World):
    is_game = True

    def __init__(self, game: Any) -> None:
        super().__init__(game.rules, game.start().copy())
        self.width = game.move_count

    def make_roots(self, count: int) -> Array:
        return np.zeros((count, len(self.work)), np.int64)

    def root(self, start: Position) -> Array:
        return _going_on(start).state


class GameWorld(World):
    is_game = True

    def __init__(self, game: Game, base: Agent | None) -> None:
        super().__init__()
        self.game, self.base, self.width = game, base, game.move_count

    def root(self, start: Position) -> Position:
        return _going_on(start)

    def load(self, roots: list[Position], tree: int) -> int:
        self.game = roots[tree].game  # whose settings may differ from those that the agent was made with
        self.state, self.left = roots[tree].state, self.game.max_moves - len(roots[tree].history)
        if self.game.has_chance:  # or the search would meet the game's own random draws
            self.game.random.seed(random.getrandbits(64))
        if self.base:
            self.base.reset()
        return roots[tree].player

    def play(self, move: int) -> Outcome:
        game = self.game
        self.state, self.left = game.play(self.state, move), self.left - 1
        if (result := game.result(self.state)) is not None or not self.left:
            return float(result or 0), -1, 0
        return 0.0, checked_player(game, self.state), game.outcome(self.state)

    def pick(self, _: Array) -> int:
        if self.base is None:
            return random.choice(self._legal())
        mask = np.zeros(self.width, bool)
        mask[self._legal()] = True
        return self.base.act(self.game.observation(self.state), mask=mask)

    def planes(self, out: Array) -> None:
        out[:] = np.ravel(self.game.observation(self.state))

    def _legal(self) -> list[int]:
        return checked_moves(self.game, self.state)


def _going_on(position: Position) -> Position:
    if position.result is not None:
        raise ValueError("The game is over")
    return position


class SimulatedWorld(World):
    """A root is a `Simulator` and its mask. Moves number a grid of actions, or all that there are."""

    def __init__(self, spaces: Spaces, levels: int, base: Agent | None) -> None:
        super().__init__()
        counts = spaces.action_counts or [levels] * spaces.action.shape[0]
        self.spaces, self.base, self.width = spaces, base, prod(counts)
        if self.width > MOST_CHOICES:
            raise UserError(
                f"would have to try {self.width:,} actions in each state, and takes up to {MOST_CHOICES:,}",
                "algorithm.name" if spaces.action_counts else "algorithm.action_levels",
            )
        self._parts = grid = np.array(list(product(*map(range, counts))))
        if spaces.action_kind == "continuous":
            grid = np.linspace(-1, 1, levels, dtype=np.float32)[grid]
        self._actions = grid.reshape(self.width, *spaces.action.shape)
        self._raw_actions = spaces.decode(self._actions)

    def action(self, move: int) -> Array:
        return self._actions[move]

    def load(self, roots: list[tuple[Simulator, Any]], tree: int) -> int:
        self.simulator, self.mask = roots[tree]
        self.simulator.rewind()
        self._is_in_tree = True
        if self.base:
            self.base.reset()
        return 0

    def play(self, move: int) -> Outcome:
        self.observation, reward, has_ended, self.mask = self.simulator.step(self._raw_actions[move])
        outcome = fingerprint((self.observation, has_ended, self.mask)) if self._is_in_tree else 0
        return reward, -has_ended, outcome

    def pick(self, _: Array) -> int:
        self._is_in_tree = False
        if self.base is None:
            return random.choice(self._legal())
        # The base policy's action need not be on the grid, so it gets a place after it.
        self._raw_actions[self.width :] = [self.base.act(self.observation, mask=self.mask)]
        return self.width

    def _legal(self) -> Any:
        if self.mask is None:
            return range(self.width)
        allowed = np.atleast_2d(self.spaces.encode_mask(self.mask))
        return np.flatnonzero(allowed[np.arange(len(allowed)), self._parts].all(1)).tolist()


def fingerprint(value: Any, so_far: int = 0) -> int:
    """A checksum of a raw observation that is the same in every process."""
    if isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            so_far = fingerprint(part, so_far)
        return so_far
    return zlib.crc32(b"" if value is None else np.asarray(value).tobytes(), so_far)
