"""Games in plain Python, with known answers."""

import numpy as np

from rlplug_search.games.game import Game


class Nim(Game):
    """Take 1 to 3 of 10 stones; the last stone wins. So leave a multiple of 4."""

    move_count = 3

    def start(self):
        return 10, 0

    def player(self, state):
        return state[1]

    def moves(self, state):
        return range(min(state[0], 3))

    def play(self, state, move):
        return state[0] - move - 1, 1 - state[1]

    def result(self, state):
        return None if state[0] else 2 * state[1] - 1

    def observation(self, state):
        return np.arange(11) == state[0]


class Graph(Game):
    """A state is a name. It has a player and the state after each move, or is a result."""

    move_count = 2
    graph = None

    def start(self):
        return "start"

    def player(self, state):
        return self.graph[state][0]

    def moves(self, state):
        return [0, 1]

    def play(self, state, move):
        after = self.graph[state][1 + move]
        return self.random.choice(after) if isinstance(after, list) else after

    def result(self, state):
        return None if state in self.graph else state

    def observation(self, state):
        return np.array([state == name for name in self.graph])
