"""The games whose rules are compiled."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from rlplug import Agent, Array
from rlplug_search.games import connect_four, go, othello, tic_tac_toe
from rlplug_search.games.bits import PLAYER, RESULT
from rlplug_search.games.game import Game
from rlplug_search.worlds import CompiledWorld, World


class CompiledGame(Game):
    """Its `rules` are a module of kernels. Its first two planes are the stones of the two players."""

    rules: ModuleType
    shape: tuple[int, int, int]
    columns = "abcdefgh"
    is_bottom_up = False

    def start(self) -> Array:
        return np.zeros(4, np.int64)

    def player(self, state: Array) -> int:
        return int(state[PLAYER])

    def moves(self, state: Array) -> list[int]:
        moves = np.empty(self.move_count, np.int64)
        return moves[: self.rules.moves(state, moves)].tolist()

    def play(self, state: Array, move: int) -> Array:
        self.rules.play(state := state.copy(), move)
        return state

    def result(self, state: Array) -> float | None:
        return float(state[RESULT]) if state[PLAYER] < 0 else None

    def observation(self, state: Array) -> Array:
        planes = np.empty(self.shape, np.float32)
        self.rules.planes(state, planes.reshape(-1))
        return planes.astype(np.uint8)

    def symmetries(self, planes: Array, moves: Array) -> Iterator[tuple[Array, Array]]:
        """Those of a square, whose points are the first moves."""
        area = planes[0].size
        both = np.concatenate([planes, moves[:area].reshape(1, *planes.shape[1:])])
        for index in range(1, 8):
            turned = np.rot90(both[..., ::-1] if index > 3 else both, index, (1, 2))
            yield turned[:-1], np.append(turned[-1], moves[area:])

    def move_name(self, state: Array, move: int) -> str:
        row, column = divmod(move, self.shape[2])
        return f"{self.columns[column]}{row + 1}" if row < self.shape[1] else "pass"

    def show(self, state: Array) -> str:
        own, other = self.observation(state)[:2]
        marks = np.array(list(".OX" if self.turn(state) else ".XO"))[own + 2 * other]
        rows = [f"{number:>2} {' '.join(row)}" for number, row in enumerate(marks, 1)]
        heading = "   " + " ".join(self.columns[: self.shape[2]])
        return "\n".join([*rows[::-1], heading] if self.is_bottom_up else [heading, *rows])

    def turn(self, state: Array) -> int:
        """Whose turn it is or, once it is over, would be."""
        return int(state[PLAYER] if state[PLAYER] >= 0 else -1 - state[PLAYER])

    def world(self, base: Agent | None = None) -> World:
        return super().world(base) if base else CompiledWorld(self)


class TicTacToe(CompiledGame):
    rules, shape, move_count = tic_tac_toe, (3, 3, 3), 9


class ConnectFour(CompiledGame):
    rules, shape, move_count = connect_four, (3, 6, 7), 7
    columns, is_bottom_up = "1234567", True

    def symmetries(self, planes: Array, moves: Array) -> Iterator[tuple[Array, Array]]:
        yield planes[..., ::-1], moves[::-1]

    def move_name(self, state: Array, move: int) -> str:
        return self.columns[move]

    def show(self, state: Array) -> str:
        return "\n".join(line[3:] for line in super().show(state).splitlines())


class Othello(CompiledGame):
    rules, shape, move_count = othello, (3, 8, 8), 65

    def start(self) -> Array:
        black, white, legal = (28, 35), (27, 36), (19, 26, 37, 44)
        return np.array([0, 0, *(sum(1 << bit for bit in it) for it in (black, white, legal))])


class Go(CompiledGame):
    rules, columns, is_bottom_up = go, "ABCDEFGHJKLMNOPQRST", True

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        size = settings.size
        self.shape, self.move_count = (2 * settings.history + 1, size, size), size**2 + 1
        self._start = go.start(size, settings.komi, settings.superko == "forbid", settings.history)

    def start(self) -> Array:
        return self._start

    def lead(self, state: Array) -> float:
        """Black's, in points, if the game ended here."""
        return go.half_lead(state.copy()) / 2
