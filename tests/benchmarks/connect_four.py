"""Measures a Connect Four run against OpenSpiel's MCTS and, with --positions, against a solver."""

import argparse
import random
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pyspiel
from bitbully import BitBully, Board

import rlplug
from rlplug import Setup
from rlplug.recipe.validation import read_draft, validate
from rlplug.training.evaluation import Evaluator
from rlplug_search.games.environment import Matches
from rlplug_search.games.opponents import Opponent


class OpenSpielMcts(Opponent):
    """With the settings of OpenSpiel's own example, which also backs up solved positions."""

    def __init__(self):
        self.game = pyspiel.load_game("connect_four")
        self.bot = pyspiel.MCTSBot(
            self.game, pyspiel.RandomRolloutEvaluator(1, 0), 2, 1000, 1000, True, 0, False
        )

    def choose(self, positions):
        states = [self.game.new_initial_state() for _ in positions]
        for state, position in zip(states, positions, strict=True):
            for move in position.history:
                state.apply_action(move)
        return [self.bot.step(state) for state in states]


def match(agent, games, opening_moves):
    game = agent.game
    game.make = lambda *_, **__: Matches(game, games, [OpenSpielMcts()], opening_moves)
    tables = {"algorithm": {"name": "uct"}, "env": {"id": "connect-four"}, "run": {"steps": 1}}
    recipe = validate(read_draft(tables, {"evaluation.episodes": games}))
    with closing(Evaluator(Setup(recipe, game.spaces), game)) as evaluator:
        return evaluator.score(agent, 0).views


def error_percent(agent, path, solver):
    """How often its move is worse, as a win, a draw or a loss, than the best."""
    lines = [line.split() for line in path.read_text().splitlines()]
    histories = [[int(column) - 1 for column in moves] for moves, _ in lines]
    thoughts, errors = agent.think([agent.game.replay(0, history) for history in histories]), Counter()
    for history, thought, (_, score) in zip(histories, thoughts, lines, strict=True):
        board = Board()
        board.play(history)
        errors[np.sign(solver.score_move(board, thought.choose())) < np.sign(int(score))] += 1
    return 100 * errors[True] / len(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--positions", type=Path, help="a folder with Pascal Pons' files Test_L*_R*")
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--simulations", type=int, nargs="+", default=[200])
    options, solver = parser.parse_args(), BitBully()
    for simulations in options.simulations:
        random.seed(0)
        agent = rlplug.load(options.run, overrides={"algorithm.simulations": simulations})
        for opening_moves in (0, 2) if options.games else ():
            views = {key: round(it, 1) for key, it in match(agent, options.games, opening_moves).items()}
            print(f"{simulations} simulations, {opening_moves} random moves first: {views}", flush=True)
        for path in sorted(options.positions.glob("Test_*")) if options.positions else ():
            print(
                f"{simulations} simulations, {path.name}: {error_percent(agent, path, solver):.1f}%",
                flush=True,
            )


if __name__ == "__main__":
    main()
