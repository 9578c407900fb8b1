from typing import NamedTuple

import numpy as np

from rlplug import Array
from rlplug_search.games.game import Game

STONES = 15


class State(NamedTuple):
    stones: int
    player: int


class NewName(Game):
    """The players take 1 to 3 stones in turn. A state is any object, and `play` must not change it."""

    move_count = 3

    def start(self) -> State:
        return State(STONES, 0)

    def player(self, state: State) -> int:
        return state.player

    def moves(self, state: State) -> list[int]:
        return list(range(min(state.stones, self.move_count)))

    def play(self, state: State, move: int) -> State:
        return State(state.stones - move - 1, 1 - state.player)

    def result(self, state: State) -> float | None:
        """Player 0's. Whoever would move now has lost."""
        return None if state.stones else 1.0 if state.player else -1.0

    def observation(self, state: State) -> Array:
        """What the player to move sees. A board would be [planes, height, width]."""
        return np.arange(STONES + 1) == state.stones

    def show(self, state: State) -> str:
        return f"{'o' * state.stones} ({state.stones})"

    def move_name(self, state: State, move: int) -> str:
        return str(move + 1)
