"""The rules, against published counts and OpenSpiel, and games as environments."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pyspiel
import pytest
from scipy import stats

import rlplug
from rlplug import Episode, testing
from rlplug.kit import generator
from rlplug_search import GameSettings, game_plugin
from rlplug_search.games import boards, go
from rlplug_search.games.open_spiel import OpenSpielGame
from rlplug_search.games.opponents import make_opponent
from rlplug_search.games.scores import describe_match, wilson
from rlplug_search.settings import GoSettings
from tiny_games import Nim

PLAIN = GameSettings(id="")


def make_go(size, **settings):
    return boards.Go(GoSettings(id="go", size=size, **settings))


def after(game, names):
    position = game.new()
    for name in names.split():
        position = position.play({game.move_name(position.state, it): it for it in position.moves}[name])
    return position


def plies(game):
    """The distinct states of each ply, with the number of ways to reach them."""
    level = Counter([tuple(game.start())])
    while level:
        yield level
        earlier, level = level, Counter()
        for words, ways in earlier.items():
            state = np.array(words)
            for move in game.moves(state) if game.result(state) is None else ():
                level[tuple(game.play(state, move).tolist())] += ways


def test_tic_tac_toe_has_its_known_states_games_and_symmetry_classes():
    game = boards.TicTacToe(PLAIN)
    states = {words: ways for level in plies(game) for words, ways in level.items()}
    results = Counter()
    for words, ways in states.items():
        results[game.result(np.array(words))] += ways
    assert len(states) == 5478
    assert results == {None: 294_778, 1: 131_184, -1: 77_904, 0: 46_080}
    sources = game.permutations()[0]
    assert len({min(map(bytes, game.observation(np.array(it)).ravel()[sources])) for it in states}) == 765


def test_connect_four_has_its_known_numbers_of_positions():
    counts = [len(level) for level in itertools.islice(plies(boards.ConnectFour(PLAIN)), 9)]
    assert counts == [1, 7, 49, 238, 1120, 4263, 16422, 54859, 184275]


def test_othello_has_its_known_numbers_of_games():
    counts = [level.total() for level in itertools.islice(plies(boards.Othello(PLAIN)), 1, 9)]
    assert counts == [4, 12, 56, 244, 1396, 8200, 55092, 390216]


@pytest.mark.parametrize(("size", "expected"), [(2, 57), (3, 12_675)])
def test_go_has_its_known_numbers_of_legal_positions(size, expected):
    """A board is legal if putting its stones down one by one, for either colour, captures none."""
    game, legal = make_go(size), 0
    for colours in itertools.product((0, 1, None), repeat=size**2):
        state, stones = game.start(), [(move, it) for move, it in enumerate(colours) if it is not None]
        for move, colour in stones:
            state = state.copy()
            state[go.PLAYER], state[go.PLY] = colour, 0
            if move in game.moves(state):
                state = game.play(state, move)
        legal += state[go.EMPTIES] == size**2 - len(stones)
    assert legal == expected


@pytest.mark.parametrize(
    ("name", "game", "games"),
    [
        ("tic_tac_toe", boards.TicTacToe(PLAIN), 1000),
        ("connect_four", boards.ConnectFour(PLAIN), 2000),
        ("othello", boards.Othello(PLAIN), 1000),
        ("go(board_size=3,komi=0.0)", make_go(3, komi=0, superko="draw"), 1000),
        ("go(board_size=5)", make_go(5, superko="draw"), 1000),
        ("go(board_size=9)", make_go(9, superko="draw"), 200),
        ("go(board_size=19)", make_go(19, superko="draw"), 10),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_random_games_go_as_in_openspiel(name, game, games):
    oracle, luck = pyspiel.load_game(name), random.Random(0)
    for _ in range(games):
        theirs, ours = oracle.new_initial_state(), game.start()
        while not theirs.is_terminal():
            moves = theirs.legal_actions()
            assert (game.player(ours), game.moves(ours)) == (theirs.current_player(), moves), theirs.history()
            theirs.apply_action(move := luck.choice(moves))
            ours = game.play(ours, move)
        assert game.result(ours) == theirs.returns()[0], theirs.history()


def test_go_forbids_exactly_the_moves_that_repeat_a_board():
    strict, lenient, luck, repeats = make_go(3), make_go(3, superko="draw"), random.Random(0), 0
    for _ in range(300):
        ours, other, seen = strict.new(), lenient.new(), set()
        while ours.moves:
            seen.add(str(ours))
            new = [move for move in other.moves[:-1] if str(other.play(move)) not in seen]
            assert ours.moves == [*new, 9]
            repeats += len(other.moves) - len(ours.moves)
            move = luck.choice(new or [9])
            ours, other = ours.play(move), other.play(move)
    assert repeats > 10


def test_go_shows_earlier_boards_and_scores_areas():
    game = make_go(5, history=3, komi=0.5)
    position = after(game, "B1 A1 A2")
    stones = [[game.move_name(None, it) for it in np.flatnonzero(plane)] for plane in position.observation]
    assert stones == [[], ["B1", "A2"], ["A1"], ["B1"], [], ["B1"], []]
    walls = after(game, "B1 D1 B2 D2 B3 D3 B4 D4 B5 D5 pass pass")
    assert (game.lead(walls.state), walls.result) == (-0.5, -1)
    assert game.lead(after(game, "B1 D1 B2 D2 B3 D3 B4 D4 B5 D5 C3").state) == 0.5


@pytest.mark.parametrize(
    "game", [boards.TicTacToe(PLAIN), boards.ConnectFour(PLAIN), boards.Othello(PLAIN), make_go(4)]
)
def test_playouts_pick_each_legal_move_equally(game):
    position, luck = game.new(), generator(0)
    for index in range(6 if game.move_count == 9 else 14):
        position = position.play(next(it for it in position.moves[index % 2 :] if position.play(it).moves))
    counts = Counter(game.rules.pick(position.state, luck) for _ in range(5000))
    assert sorted(counts) == position.moves
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_each_opening_is_played_from_both_sides():
    env = boards.ConnectFour(GameSettings(id="", opening_moves=4)).make(20, cores=1, training=False)
    env.restart(101)
    openings = [position.history[:4] for position in env.positions]
    assert openings[::2] == openings[1::2] and len(set(openings)) == 10
    assert [position.player for position in env.positions] == [0, 1] * 10


def test_a_match_is_described_with_an_interval_and_elo():
    assert wilson(0.75, 40) == pytest.approx(tuple(stats.binomtest(30, 40).proportion_ci(method="wilson")))
    results = [(1, 0)] * 9 + [(1, 1), (0, 1), (-1, 1)]
    episodes = [Episode(0, result, 1, {"opponent": which}) for result, which in results]
    views = describe_match(episodes, ["random", "uct:50"])
    assert (views["wins"], views["draws"], views["losses"], views["score_percent"]) == (10, 1, 1, 87.5)
    assert (views["elo_vs_random"], views["elo_vs_uct_50"]) == (pytest.approx(400 * math.log10(19)), 0)


@pytest.mark.parametrize("name", ["Hex(board_size=4)", "backgammon", "dots_and_boxes", "mancala", "nim"])
def test_openspiels_games_are_searched(name):
    tables = {"algorithm": {"name": "uct", "simulations": 30, "horizon": 20}, "run": {"steps": 30}}
    changes = {"env.id": f"openspiel/{name}", "evaluation.episodes": 2, "evaluation.max_steps": 3}
    agent = rlplug.run(tables, changes, quiet=True).agent
    assert agent.act(position := agent.game.new()) in position.moves


@pytest.mark.parametrize(
    ("name", "cause"),
    [("kuhn_poker", "perfect information"), ("hexx", "Did you mean 'hex'"), ("go(a=1)", "refuses")],
)
def test_openspiels_other_games_are_refused(name, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        OpenSpielGame(GameSettings(id=f"openspiel/{name}"))


class Mutating(Nim):
    def start(self):
        return [10, 0]

    def play(self, state, move):
        state[:] = super().play(state, move)
        return state


class Stuck(Nim):
    def moves(self, state):
        return [] if state[0] < 4 else super().moves(state)


class Lucky(Nim):
    def play(self, state, move):
        return super().play(state, random.choice(self.moves(state)))


class Lopsided(Nim):
    def symmetries(self, planes, moves):
        yield planes, moves[::-1]


@pytest.mark.parametrize(
    ("game", "fault"),
    [
        (Mutating, "changes a state"),
        (Stuck, "needs a move to pass"),
        (Lucky, "has_chance"),
        (Lopsided, "symmetry"),
    ],
)
def test_the_kit_names_a_games_fault(game, fault):
    testing.check_environment(game_plugin("mine", "", Nim))
    with pytest.raises(testing.NonConforming, match=fault):
        testing.check_environment(game_plugin("mine", "", game))


def test_a_recurrent_opponent_plays_as_it_would_through_a_whole_game(train):
    run = train(env__id="connect-four", network__lstm=8, run__steps=40, evaluation__deterministic=True)
    game = boards.ConnectFour(PLAIN)
    opponent, position = make_opponent(str(run.path), game), game.new(0)
    while position.moves:
        own = run.agent.act_batch(game.arrays([position]), np.array([not position.history]), True)
        assert opponent.choose([position]) == own.tolist()
        later = game.arrays([position]), np.array([False])
        assert opponent.agent.value_batch(*later) == run.agent.value_batch(*later)
        position = position.play(own[0])
        position = position.play(position.moves[-1]) if position.moves else position
