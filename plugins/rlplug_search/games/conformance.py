"""Does a game keep the promises that the search relies on?"""

import random
from collections.abc import Iterator

import numpy as np

from rlplug_search.games.game import BrokenRules, Game, Position

GAMES = 20


def find_faults(game: Game) -> Iterator[str]:
    """Plays random games. Each fault is worded to follow the game's name."""
    try:
        yield from _play(game)
    except BrokenRules as error:
        yield error.fault


def _play(game: Game) -> Iterator[str]:
    rng, finished = random.Random(0), 0
    planes, moves = game.permutations()
    if any(sorted(row) != list(range(table.shape[1])) for table in (planes, moves) for row in table):
        yield "has a symmetry that does not merely rearrange the observation and the moves."
    for seed in range(GAMES):
        position = game.new(seed)
        while position.result is None:
            if position.observation.shape != game.spaces.observation_space.shape:
                yield f"changes the shape of its observation after the moves {list(position.history)}."
            before = _seen(game, position)
            after = position.play(rng.choice(position.moves))
            if _seen(game, position) != before:
                yield "changes a state in `play`, which should make a new one."
            position = after
        if not -1 <= position.result <= 1:
            yield f"ends with the result {position.result}, which should be from -1 to 1."
        finished += game.result(position.state) is not None
        yield from _check_replay(game, position, planes[seed % len(planes)], moves[seed % len(moves)])
    if not finished:
        yield f"never has a result, in {GAMES} random games of `max_moves` = {game.max_moves}."


def _seen(game: Game, position: Position) -> tuple[object, ...]:
    state = position.state
    return position.observation.tobytes(), game.result(state), str(position)


def _check_replay(game: Game, last: Position, planes: np.ndarray, moves: np.ndarray) -> Iterator[str]:
    try:
        repeats = _seen(game, game.replay(last.seed, last.history)) == _seen(game, last)
    except ValueError:
        repeats = False
    if not repeats:
        yield "goes differently for the same moves. Set `has_chance`, and draw from `self.random`."
    position = mirrored = game.new(last.seed)
    start, images = position.observation.ravel(), moves.argsort()
    if game.has_chance or not np.array_equal(start[planes], start):  # then no game leads to the mirror image
        return
    for move in last.history:
        if sorted(images[position.moves]) != sorted(mirrored.moves):
            yield f"has a symmetry under which other moves are legal, after {list(position.history)}."
        position, mirrored = position.play(move), mirrored.play(images[move])
        is_alike = np.array_equal(position.observation.ravel()[planes], mirrored.observation.ravel())
        if not is_alike or position.result != mirrored.result:
            yield f"has a symmetry that turns the moves and the board differently: {list(position.history)}."
