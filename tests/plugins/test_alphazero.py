"""PUCT, self-play and the loss."""

import random
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlplug
from rlplug.recipe.validation import read_draft
from rlplug.runs import learner_state
from rlplug.runs.checkpoints import read_checkpoint
from rlplug.testing.trial import are_equal
from rlplug.training.job import prepare
from rlplug_search import GameSettings
from rlplug_search.alphazero import window
from rlplug_search.alphazero.network import AlphaZeroLoss, PolicyAndValue, folded
from rlplug_search.alphazero.resigning import Resignation
from rlplug_search.alphazero.search import Search
from rlplug_search.alphazero.self_play import SelfPlay
from rlplug_search.games import boards
from rlplug_search.settings import AlphaZeroSettings
from tiny_games import GRAPHS, graph_game

CONNECT_FOUR, TIC_TAC_TOE = boards.ConnectFour(GameSettings(id="")), boards.TicTacToe(GameSettings(id=""))
SMALL = {
    "algorithm": {"name": "alphazero", "simulations": 8, "batch_size": 32, "window": 300, "value_hidden": 8},
    "env": {"id": "tic-tac-toe", "num_envs": 8},
    "network": {"blocks": 1, "filters": 8},
    "evaluation": {"episodes": 2, "period": 0},
    "run": {"steps": 640, "horizon": 640},
}


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)


class Fixed(torch.nn.Linear):
    """A stand-in for the network, whose logits are a function of the planes, and whose values are 0."""

    device = "cpu"

    def __init__(self, logits):
        super().__init__(1, 1)
        self.logits = logits

    def forward(self, planes):
        return self.logits(planes).contiguous(), torch.zeros(len(planes))


def search_in(game, trees=1, logits=None, is_self_play=False, **settings):
    search = Search(game, AlphaZeroSettings(**settings), trees, is_self_play)
    search.use(Fixed(logits or (lambda planes: torch.zeros(len(planes), game.move_count))))
    return search


@pytest.mark.parametrize("name", GRAPHS)
def test_puct_solves_games_with_second_moves_cycles_and_chance(name):
    game, best, value = graph_game(name)
    (thought,) = search_in(game, simulations=2000).think([game.new()])
    assert (thought.choose(), thought.value) == (best, pytest.approx(value, abs=0.08))


def test_parallel_leaves_spread_out_and_their_virtual_losses_are_taken_back():
    search = search_in(CONNECT_FOUR, simulations=7, parallel_leaves=7, cache_megabytes=0)
    (thought,) = search.think([CONNECT_FOUR.new()])
    assert (search.batches, search.evaluations) == (2, 8)
    assert thought.probabilities == pytest.approx([1 / 7] * 7) and not thought.values.any()


def test_huge_logits_on_illegal_moves_leave_the_priors_whole():
    search = search_in(TIC_TAC_TOE, logits=lambda planes: 1e30 * (planes[:, :9] + planes[:, 9:18]))
    (thought,) = search.think([TIC_TAC_TOE.replay(0, [0, 3, 1, 4])])
    assert thought.choose() == 2
    assert search.forest.root_edges(0)["prior"] == pytest.approx([0.2] * 5)


def test_priors_are_turned_back_from_each_symmetry():
    """This network likes the square opposite its own stone, however the board is turned."""
    search = search_in(
        TIC_TAC_TOE, 32, lambda planes: 9 * planes[:, :9].flip(1), cache_megabytes=0, simulations=2
    )
    search.think([TIC_TAC_TOE.replay(0, [1, 0])] * 32)
    edges = [search.forest.root_edges(tree) for tree in range(32)]
    assert {int(it["move"][it["prior"].argmax()]) for it in edges} == {7}


def test_the_cache_saves_evaluations_and_changes_no_result():
    same = {
        "logits": lambda planes: planes[:, :7],
        "symmetries": False,
        "parallel_leaves": 1,
        "simulations": 300,
    }
    searches = [search_in(CONNECT_FOUR, cache_megabytes=size, **same) for size in (0, 1)]
    first, second = (search.think([CONNECT_FOUR.new()])[0] for search in searches)
    assert np.array_equal(first.probabilities, second.probabilities)
    assert searches[1].evaluations < 0.95 * searches[0].evaluations


def test_a_kept_subtree_has_its_statistics():
    search, position = search_in(CONNECT_FOUR, is_self_play=True, simulations=300), CONNECT_FOUR.new()
    search.think([position])
    nodes, edges, _ = search.forest.tree(0)

    def below(node):
        own = edges[nodes[node]["first"] :][: nodes[node]["count"]]
        return [
            (*it[["move", "visits", "total"]].item(), below(it["child"]) if it["child"] else None)
            for it in own
        ]

    expected = below(edges[3]["child"])
    search.begin(0, position.play(3), 3)
    assert below(0) == expected and sum(visits for _, visits, *_ in expected) > 10


def test_noise_varies_only_self_play():
    def spread(is_self_play):
        search = search_in(CONNECT_FOUR, 16, is_self_play=is_self_play, dirichlet_alpha=0.1, simulations=21)
        return np.std([it.probabilities for it in search.think([CONNECT_FOUR.new()] * 16)])

    assert spread(False) == pytest.approx(0) and spread(True) > 0.03


@pytest.mark.parametrize(("name", "expected"), [("moves twice", [0.5, 1]), ("second begins", [0.5, 1])])
def test_targets_are_the_discounted_result_for_the_player_to_move(name, expected):
    game, settings = graph_game(name)[0], AlphaZeroSettings(gamma=0.5, sampled_moves=0, segment_steps=2)
    collector = SelfPlay(game, settings, 1)
    collector.search.use(Fixed(lambda planes: torch.zeros(len(planes), 2)))
    batch = next(iter(collector))
    assert batch["value"].tolist() == expected and batch["policy"].argmax(1).tolist() == [1, 1]


def test_the_loss_is_the_lectures():
    network = Fixed(lambda planes: torch.tensor([[0.0, np.log(3), 50.0]]))
    network.weight.data.fill_(2), network.bias.data.fill_(1)
    columns = {"planes": [[0]], "legal": [[True, True, False]], "policy": [[0.5, 0.5, 0]], "value": [-1.0]}
    losses = AlphaZeroLoss(network, 0.01)(TensorDict(columns, [1]))
    found = [losses[f"loss_{key}"].item() for key in ("value", "policy", "weights")]
    assert found == pytest.approx([1, -0.5 * np.log(1 / 4 * 3 / 4), 0.05])


def test_folding_the_normalisation_changes_no_output():
    network, planes = PolicyAndValue(prepare(read_draft(SMALL)).setup), torch.rand(16, 27)
    network(3 * planes)
    torch.testing.assert_close(folded(network)(planes), network.eval()(planes))


def test_the_window_keeps_the_latest_turns_them_whole_and_is_saved(monkeypatch):
    monkeypatch.setattr(window, "BLOCK", 4)
    kept, restored = (window.Window(7, *TIC_TAC_TOE.permutations()) for _ in range(2))
    for first in range(0, 18, 3):
        square = torch.eye(9)[[1] * 3]
        columns = {"planes": square.repeat(1, 3), "legal": square > 0, "policy": square}
        kept.extend(TensorDict(columns | {"value": torch.arange(first, first + 3)}, [3]))
    restored.load_state_dict(kept.state_dict())
    batch, again = (torch.manual_seed(0) and it.sample(200) for it in (kept, restored))
    assert (batch == again).all() and set(batch["value"].tolist()) == set(range(11, 18))
    assert torch.equal(batch["planes"][:, :9], batch["policy"])
    assert set(batch["policy"].argmax(1).tolist()) == {1, 3, 5, 7}
    anew = window.Window(7, *TIC_TAC_TOE.permutations())
    anew.load_state_dict({key: it for key, it in kept.state_dict().items() if key != "name"})
    names = [list(it.state_dict()["blocks"][0]) for it in (kept, restored, anew)]
    assert names[0] == names[1] != names[2]  # or a checkpoint would take another window's block for its own


def test_the_resignation_threshold_keeps_false_positives_rare():
    settings = AlphaZeroSettings(resign_below=-0.5)
    hopeless, saved = [(-0.99, False)] * 38, [(-0.9, True), (-0.8, True), (-0.7, True), (-0.6, True)]
    assert Resignation(settings, hopeless[:5]).threshold == -np.inf
    assert Resignation(settings, hopeless).threshold == -0.5
    assert Resignation(settings, hopeless + saved).threshold == -0.7  # 2 of the 40 below it were saved


@pytest.mark.parametrize(("needed", "is_promoted"), [(0, True), (1, False)])
def test_only_a_network_that_wins_the_gate_takes_over(needed, is_promoted):
    gate = {"algorithm": {"gate_period": 8, "gate_games": 10, "gate_score": needed}}
    with closing(prepare(read_draft(SMALL, gate)).setup.make_learner(rlplug.Team())) as learner:
        first = {key: it.clone() for key, it in learner.agent_state().items()}
        learner.advance(0, 200)
        assert "gate_score" in learner.report().metrics
        assert are_equal(learner.agent_state(), first) != is_promoted


def test_a_stop_in_mid_search_is_resumed_exactly():
    changes = {"algorithm": {"resign_below": -0.05, "played_out": 0.5, "false_resignations": 0.9}}
    setup, polls = prepare(read_draft(SMALL, changes)).setup, iter(range(10**6))

    def finish(learner, now):
        learner.advance(now, 960 - now)
        return learner.agent_state()

    unbroken = finish(learner := setup.make_learner(rlplug.Team()), 0)
    assert learner.report().metrics["resigned"][0] > 0
    learner = setup.make_learner(replace(rlplug.Team(), is_stopping=lambda: next(polls) > 500))
    now = learner.advance(0, 960)
    assert 300 < now < 900
    saved = learner_state.unpack(learner_state.save(learner, Path(), 0))
    learner_state.restore(learner := setup.make_learner(rlplug.Team()), saved, Path(), True)
    assert are_equal(finish(learner, now), unbroken)


@pytest.mark.slow
def test_two_ranks_play_their_own_games_and_keep_one_network():
    changes = {"trainer.devices": 2, "algorithm": {"gate_period": 8, "gate_games": 4}}
    run = rlplug.run(SMALL, changes, quiet=True)
    rlplug.resume(run.path, {"run.steps": 1280}, quiet=True)
    first, second = (it["state"] for it in read_checkpoint(run.path / "checkpoints/latest.ckpt")["learners"])
    assert are_equal(first["network"], second["network"]) and first["updates"] > 40
    assert [it[1] for it in first["self_play"]["records"]] != [it[1] for it in second["self_play"]["records"]]


@pytest.mark.slow
def test_the_recipe_never_loses_at_tic_tac_toe():
    """Whatever the opponent plays, which includes every perfect strategy."""
    agent = rlplug.run("alphazero", {"evaluation.episodes": 2}, quiet=True).agent

    @cache
    def worst(words, side):
        position = type(agent.game.new())(agent.game, np.array(words), (), 0)
        if position.result is not None:
            return position.result * (1 - 2 * side)
        moves = [agent.act(position)] if position.player == side else position.moves
        return min(worst(tuple(position.play(move).state), side) for move in moves)

    assert [worst(tuple(agent.game.start()), side) for side in (0, 1)] == [0, 0]
    threat = agent.game.replay(0, [0, 4, 1])
    assert agent.act(threat.observation, mask=agent.game.masks([threat])[0]) == 2
