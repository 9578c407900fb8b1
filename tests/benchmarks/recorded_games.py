"""Prints Connect Four games between two UCT players, as the records for sweeps/records-first."""

import random

from rlplug_search import GameSettings
from rlplug_search.games.boards import ConnectFour
from rlplug_search.games.opponents import make_opponent

GAMES, RANDOM_MOVES = 2000, 3

if __name__ == "__main__":
    random.seed(0)
    game = ConnectFour(GameSettings(id="connect-four"))
    player, playing = make_opponent("uct:1000", game), [game.new()] * GAMES
    for _ in range(RANDOM_MOVES):
        playing = [it.play(random.choice(it.moves)) for it in playing]
    while playing:
        after = [it.play(move) for it, move in zip(playing, player.choose(playing), strict=True)]
        playing = [it for it in after if it.result is None]
        for position in (it for it in after if it.result is not None):
            print("".join(game.move_name(position.state, move) for move in position.history))
