"""UCT, rollouts and KR-UCT against known answers, and the commands for playing."""

import io
import json
import math
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlplug
from rlplug_gymnasium.forks import Fork
from rlplug_search import GameSettings, game_plugin, tree
from rlplug_search.games import boards
from rlplug_search.gtp import Engine
from rlplug_search.kernel_regression import Node
from rlplug_search.planners import PlayoutAgent
from rlplug_search.settings import KrUctSettings, RolloutSettings, UctSettings
from rlplug_search.terminal import play
from tiny_games import GRAPHS, Nim, graph_game

PLAIN = GameSettings(id="")


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


def searcher(game, **settings):
    return PlayoutAgent(UctSettings(**settings), game.spaces, True, game)


def plan(name, env_id, out=None, **changes):
    tables = {"algorithm": {"name": name}, "env": {"id": env_id}, "run": {"steps": 1}}
    changes = {"evaluation.episodes": 1} | {key.replace("__", "."): it for key, it in changes.items()}
    return rlplug.run(tables, changes, out=out, quiet=True)


def test_selection_follows_the_two_formulas():
    nodes, edges, used = tree.Forest.make(1, 2, 3).tree(0)
    tree.expand(nodes, edges, used, 0, 0, np.arange(3), 3)
    luck = np.random.default_rng(0)
    for _ in range(200):
        visits, means, priors = luck.integers(1, 30, 3), luck.uniform(-1, 1, 3), luck.dirichlet([1] * 3)
        edges["visits"][:3], edges["total"][:3], edges["prior"][:3] = visits, means * visits, priors
        nodes["visits"][0] = total = visits.sum()
        uct, puct = (
            means + 0.7 * np.sqrt(2 * math.log(total) / visits),
            means + 2 * priors * total**0.5 / (1 + visits),
        )
        assert tree.select_uct(nodes, edges, 0, 0.7, False, np.zeros(1, np.int64))[1] == uct.argmax()
        assert tree.select_puct(nodes, edges, 0, 2.0, False, np.zeros(3), 0.0)[1] == puct.argmax()


@pytest.mark.parametrize(("history", "best"), [("010101", 0), ("6010101", 0), ("01010", 0)])
def test_uct_takes_a_win_for_either_player_and_blocks_one(history, best):
    game = boards.ConnectFour(PLAIN)
    assert searcher(game).act(game.replay(0, map(int, history))) == best


@pytest.mark.parametrize("name", GRAPHS)
def test_uct_solves_games_with_second_moves_cycles_and_chance(name):
    game, best, value = graph_game(name)
    (thought,) = searcher(game, simulations=3000).think([game.new()])
    assert (thought.choose(), thought.value) == (best, pytest.approx(value, abs=0.08))


def test_a_finished_game_is_not_searched():
    game = boards.TicTacToe(PLAIN)
    with pytest.raises(ValueError, match="over"):
        searcher(game).think([game.replay(0, [0, 3, 1, 4, 2])])


@pytest.mark.parametrize(
    ("member", "wrong", "cause"), [("player", -1, "0 and 1"), ("moves", [3], "move_count")]
)
def test_rules_that_break_deep_in_a_search_are_named(member, wrong, cause):
    game, right = Nim(PLAIN), getattr(Nim(PLAIN), member)
    setattr(game, member, lambda state: wrong if state[0] == 5 else right(state))
    with pytest.raises(rlplug.TrainingError, match=cause):
        searcher(game).act(game.new())


def test_compiled_rules_and_plain_ones_give_the_same_tree(monkeypatch):
    game = boards.TicTacToe(PLAIN)
    compiled, plain = searcher(game, simulations=300), searcher(game, simulations=300)
    plain.world = world = super(boards.CompiledGame, game).world()
    plain._roots = world.make_roots(1)
    monkeypatch.setattr(type(world), "pick", lambda self, luck: game.rules.pick(self.state, luck))
    for agent in (compiled, plain):
        random.seed(1)
        agent.act(game.new())
    assert np.array_equal(compiled._forest.edges, plain._forest.edges)


def test_a_full_tree_stops_growing_and_still_finds_the_move(monkeypatch):
    monkeypatch.setattr(tree, "MOST_EDGES", 30)
    game = boards.ConnectFour(PLAIN)
    assert searcher(game).act(game.replay(0, map(int, "010101"))) == 0


def test_rollouts_estimate_the_base_policys_action_values():
    """After 1, 2 or 3 of 4 stones, random play wins with chance 1/2, 1/2 and 0."""
    game = Nim(PLAIN)
    agent = PlayoutAgent(RolloutSettings(rollouts=2000), game.spaces, True, game)
    (thought,) = agent.think([game.replay(0, [2, 2])])
    assert thought.values[thought.actions.argsort()] == pytest.approx([0, 0, -1], abs=0.06)


@pytest.mark.parametrize("wrappers", [[], ["RecordEpisodeStatistics"]], ids=["table", "copies"])
def test_uct_finds_the_value_of_a_slippery_step(wrappers):
    """Beside the goal, with two steps left, the best is to slip along the edge: 1/3 + 1/3 * 1/3."""
    lake = {"desc": ["HHH", "HSG"]}
    changes = {"env__kwargs": lake, "env__wrappers": wrappers, "algorithm__horizon": 2}
    agent = plan("uct", "FrozenLake-v1", algorithm__simulations=4000, **changes).agent
    env = gymnasium.make("FrozenLake-v1", **lake)
    state, _ = env.reset(seed=0)
    assert agent.value(state, env=env) == pytest.approx(4 / 9, abs=0.04)


def test_a_copy_knows_nothing_of_the_future_and_leaves_its_original_alone():
    envs = [gymnasium.make("Blackjack-v1") for _ in range(2)]
    for env in envs:
        env.reset(seed=3)
    fork, hands = Fork(envs[0]), set()
    for _ in range(50):
        fork.rewind()
        hands.add(fork.step(1)[0])
    assert len(hands) > 5 and envs[0].step(1) == envs[1].step(1)


def test_rollouts_improve_a_random_policy_and_a_trained_one():
    lake = {"evaluation__episodes": 100, "algorithm__rollouts": 500}
    assert plan("rollout", "FrozenLake-v1", **lake).summary["eval_return_mean"] > 0.1  # random: 0.014
    base = plan("q-learning", "FrozenLake-v1", "base", run__steps=3000, evaluation__episodes=300)
    improved = plan("rollout", "FrozenLake-v1", algorithm__base_policy="base", **lake)
    assert improved.summary["eval_return_mean"] > base.summary["eval_return_mean"] + 0.1


def test_counts_become_the_true_model_and_are_saved():
    changes = {"algorithm__model": "counts", "algorithm__known_visits": 300, "algorithm__rollouts": 5}
    run = plan("rollout", "FrozenLake-v1", env__kwargs={"desc": ["HHH", "HSG"]}, run__steps=1500, **changes)
    agent = rlplug.load(run.path, overrides={"algorithm.rollouts": 5000, "algorithm.horizon": 1})
    (thought,) = agent.think([4])
    assert thought.values[thought.actions.argsort()] == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.07)


def test_planning_obeys_masks():
    run = plan(
        "uct",
        "Taxi-v4",
        env__wrappers=["RecordEpisodeStatistics"],
        algorithm__simulations=8,
        algorithm__horizon=5,
        evaluation__max_steps=30,
    )
    # A step costs 1 and a delivery earns 21. A forbidden pickup or drop would cost 9 more.
    assert run.summary["eval_return_mean"] + run.summary["eval_length_mean"] in (0, 21)


def test_kernel_regression_matches_its_definition():
    settings, luck = KrUctSettings(bandwidth=0.3, initial_actions=4), np.random.default_rng(0)
    node, tried = Node(luck.uniform(-1, 1, (4, 2)), settings), []
    for _ in range(60):
        index, value = node.select(), luck.normal()
        node.add(index, value)
        tried.append((node.actions[index], value))
    places, values = map(np.array, zip(*tried, strict=True))
    kernel = np.exp(-np.square(node.actions[:, None] - places).sum(-1) / 0.18)
    assert len(node.actions) > 10
    assert (node.weights, node.totals) == (pytest.approx(kernel.sum(1)), pytest.approx(kernel @ values))


def test_kr_uct_beats_uct_on_a_grid_at_an_equal_budget():
    same = {"algorithm__simulations": 100, "algorithm__horizon": 1, "evaluation__episodes": 100}
    grid = plan("uct", "putting", algorithm__action_levels=9, **same).summary["eval_return_mean"]
    assert plan("kr-uct", "putting", **same).summary["eval_return_mean"] > grid + 0.2


@pytest.mark.parametrize(
    ("name", "env_id", "changes", "cause"),
    [
        ("uct", "ALE/Pong-v5", {}, "cannot be copied"),
        ("uct", "CartPole-v1", {"algorithm__model": "counts"}, "need Discrete"),
        ("uct", "putting", {"algorithm__action_levels": 1000}, "1,000,000 actions"),
        ("uct", "go", {"env__opponent": "uct:lots"}, "from 1 to"),
        ("uct", "othello", {"env__opponent": "nobody"}, "no run folder"),
        ("uct", "tic-tac-toe", {"env__opening_moves": 9}, "before the agent's first move"),
        ("rollout", "tic-tac-toe", {"algorithm__base_policy": "nowhere"}, "base_policy: should be"),
        ("alphazero", "CartPole-v1", {}, "needs the rules of a game"),
    ],
)
def test_what_cannot_work_is_refused(name, env_id, changes, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        plan(name, env_id, **changes)
    assert not Path("runs").exists()


def test_an_environment_that_loses_its_state_in_a_pickle_is_refused(register):
    class Forgetful(gymnasium.envs.classic_control.CartPoleEnv, gymnasium.utils.EzPickle):
        _ezpickle_args, _ezpickle_kwargs = (), {}

    with pytest.raises(rlplug.UserError, match="loses its state"):
        plan("uct", register(Forgetful))


def test_eval_plays_a_match_against_another_run(shell):
    plan("uct", "connect-four", "strong", algorithm__simulations=3000)
    plan("uct", "connect-four", "weak", algorithm__simulations=10)
    match = json.loads(shell("eval strong --opponent weak --episodes 30 --json").stdout)
    assert match["wins"] >= 27 and match["score_percent_low"] > 70 and match["elo_vs_weak"] > 300
    plan("uct", "othello", "other", algorithm__simulations=2)
    with pytest.raises(rlplug.UserError, match="another game"):
        rlplug.evaluate("strong", overrides={"evaluation.env.opponent": "other"})


def test_a_person_plays_in_the_terminal(monkeypatch, capsys):
    plan("uct", "tic-tac-toe", "run")
    typed = ["undo", "z9", "A1", "undo", "hint", " a1 ", "b1", "a2"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\r\n".join(typed)))
    play(Path("run"))
    shown = capsys.readouterr().out
    for part in ("no move to take back", "'z9' is not a legal move", "probability", "The agent plays b2."):
        assert part in shown
    assert shown.endswith(" 1 X X O\n 2 X O .\n 3 O . .\nThe agent wins.\n")


def test_gtp_keeps_to_the_protocol():
    engine = Engine(plan("uct", "go", env__size=5, algorithm__simulations=50).agent)
    dialogue = {
        "# nothing": None,
        "1 protocol_version\r": "=1 2",
        "known_command genmove": "= true",
        "frobnicate": "? unknown command",
        "boardsize 19": "? unacceptable size",
        "komi many": "? syntax error",
        "komi 0.5": "=",
        "play B c3": "=",
        "7 play white C3": "?7 illegal move",
        "play b d3": "=",
        "final_score": "= B+24.5",
        "undo": "=",
        "showboard": "= \n 5 . . . . .\n 4 . . . . .\n 3 . . X . .\n 2 . . . . .\n 1 . . . . .\n   A B C D E",
        "play w pass": "=",
        "play b pass": "=",
        "play b a1": "=",
        "play b": "? syntax error",
    }
    assert {line: engine.answer(line) for line in dialogue} == dialogue


@pytest.mark.slow
def test_a_go_program_is_an_opponent_and_needs_trust_in_anothers_run(shell, monkeypatch):
    plan("uct", "go", "run", env__size=4, env__komi=0.5, algorithm__simulations=2000)
    command = f"gtp:{shell.program} gtp run --simulations 2"
    hard = {"evaluation__env": {"opponent": command}, "evaluation__episodes": 6}
    run = plan("uct", "go", env__size=4, env__komi=0.5, algorithm__simulations=2000, **hard)
    assert run.summary["eval_wins"] >= 5
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another").resolve()))
    with pytest.raises(rlplug.UserError, match="--trust"):
        rlplug.evaluate(run.path)


def test_a_plain_python_game_is_a_plugin_that_any_algorithm_can_play():
    tables = {"algorithm": {"name": "ppo", "lr": 0.003}, "env": {"id": "nim"}, "run": {"steps": 4000}}
    run = rlplug.run(tables, plugins=[game_plugin("nim", "", Nim)], quiet=True)
    assert run.summary["eval_score_percent"] > 80
