"""Games in plain Python, with known answers."""

import numpy as np

from rlplug_search import GameSettings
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


# Each with the best first move, and its value.
GRAPHS = {
    "moves twice": ({"start": (0, 0, "again"), "again": (0, -1, 1)}, 1, 1),
    "is answered": ({"start": (0, 0, "reply"), "reply": (1, -1, 1)}, 0, 0),
    "second begins": ({"start": (1, 1, "again"), "again": (1, 1, -1)}, 1, 1),
    "cycle": ({"start": (0, -1, "back"), "back": (1, 1, "start")}, 1, 0),
    "sees the die": ({"start": (0, 0.5, ["a", "b"]), "a": (0, 1, -1), "b": (0, -1, 1)}, 1, 1),
    "gamble": ({"start": (0, 0.4, [1, 1, -1, -1, 0])}, 0, 0.4),
}


def graph_game(name):
    game = Graph(GameSettings(id=name))
    game.graph, best, value = GRAPHS[name]
    game.has_chance, game.max_moves = True, 12
    return game, best, value
