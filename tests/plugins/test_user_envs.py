"""A user's environment is learned, scored and saved as what it is."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

import rlplug
import user_envs
from rlplug import Spaces, UserError
from user_envs import Signal

LEARNS = {"algorithm__lr": 0.005, "run__steps": 6000, "evaluation__episodes": 10}


def classical(name, env, steps=20_000, **algorithm):
    tables = {"algorithm": {"name": name, **algorithm}, "env": env, "run": {"steps": steps}}
    return rlplug.run(tables, {"env.max_episode_steps": 50}, quiet=True)


def test_the_parts_of_an_observation_are_bound_by_name(train, monkeypatch):
    monkeypatch.setenv("LAMPS", "red green")
    path = train(env__id="user_envs:Lamps", **LEARNS).path
    monkeypatch.setenv("LAMPS", "green red")
    assert rlplug.evaluate(path)["return_mean"] == 8
    restarted = train(env__id="user_envs:Lamps", run__init_from=path, run__steps=40)
    assert restarted.summary["eval_return_mean"] == 8
    resumed = rlplug.resume(path, {"run.steps": 6400}, quiet=True)
    assert resumed.metrics[-1]["episode_return"] > 7
    monkeypatch.setenv("LAMPS", "pid")
    in_processes = {"env.subprocess": True, "evaluation.episodes": 3}
    assert rlplug.evaluate(path, overrides=in_processes)["returns"] == [8] * 3
    monkeypatch.setenv("LAMPS", "green amber")
    with pytest.raises(
        UserError, match=r"lacks the part .observation\['red'\].*new part .observation\['amber'"
    ):
        rlplug.evaluate(path)


def test_an_agent_is_refused_other_action_bounds(train):
    path = train(env={"id": "user_envs:Order", "kwargs": {"high": 2}}).path
    wider = {"id": "user_envs:Order", "kwargs": {"high": 4}}
    with pytest.raises(UserError, match=r"actions are Box\(0.0, 4.0.*not Box\(0.0, 2.0"):
        train(env=wider, run__init_from=path)


@pytest.mark.parametrize(
    ("low", "high", "best"), [(20, np.inf, 21.7), (-np.inf, -3, -4.6), (7, 3e38, 8.5), (-50, np.inf, 0.5)]
)
def test_actions_with_one_bound_are_learned(train, low, high, best):
    run = train(env={"id": "user_envs:Order", "kwargs": {"low": low, "high": high, "best": best}}, **LEARNS)
    assert run.summary["eval_return_mean"] > 7
    assert rlplug.load(run.path).act([1.0]) == pytest.approx([best], abs=0.2)


@pytest.mark.parametrize(("low", "high"), [(0, 2), (100, 103)])
def test_an_image_is_scaled_by_its_own_bounds(train, low, high):
    network = {"name": "a3c-cnn", "convolutions": [[4, 6, 6]], "hidden": [16]}
    run = train(
        env={"id": "user_envs:TileMap", "kwargs": {"low": low, "high": high}}, network=network, **LEARNS
    )
    assert run.summary["eval_return_mean"] == 8


@pytest.mark.parametrize(("now", "change"), [(1.8e9, 5), (1.8e18, 1e9), (-1000.0, 0.01)])
def test_small_changes_of_a_large_double_reach_the_normaliser_and_the_export(train, shell, now, change):
    kwargs = {"now": now, "change": change}
    run = train(env={"id": "user_envs:Timestamp", "kwargs": kwargs}, network__normalize=True, **LEARNS)
    assert run.summary["eval_return_mean"] == 8
    both = [[now, 0.5], [now + change, 0.5]]
    assert list(map(rlplug.load(run.path).act, both)) == [0, 1]
    if now == 1.8e9:
        assert "observation: float64" in shell(f"export {run.path} --out policy.pt2").stdout
        program = torch.export.load("policy.pt2").module()
        assert program(torch.tensor(both, dtype=torch.float64))[0].tolist() == [0, 1]


@pytest.mark.parametrize(("size", "at"), [(1e20, 3), (1e9, 100), (-1e300, 100)])
def test_one_wild_reading_does_not_flatten_its_sensor(train, size, at):
    env = {"id": "user_envs:Glitch", "kwargs": {"size": size, "at": at + 1}}
    run = train(env=env, network__normalize=True, evaluation__env={"kwargs": {"at": 0}}, **LEARNS)
    assert run.summary["eval_return_mean"] == 8


def test_one_wild_reward_does_not_flatten_the_others(make_learner):
    learner = make_learner(algorithm__normalize_rewards=True, algorithm__segment_steps=50)
    learner.advance(0, 4000)
    scale, batch = learner.algorithm.reward_scale, learner.collector.collect()
    before = float(scale.scale)
    batch["next", "reward"][0, -1] = 1e25
    scale.observe(batch, rlplug.Team())
    assert before < float(scale.scale) < 20 * before


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(Signal()), 5),
        lambda: wrappers.ClipReward(wrappers.NormalizeReward(Signal()), -1, 1),
        user_envs.Holder,
    ],
)
def test_a_normaliser_is_found_at_any_depth(make):
    with pytest.raises(UserError, match=r"Normalize\w+ keeps its statistics.*network.normalize"):
        rlplug.check("a2c", env=make)


def test_a_frozen_normaliser_is_a_plain_wrapper():
    def make():
        (env := wrappers.NormalizeObservation(Signal())).update_running_mean = False
        return env

    assert rlplug.check("a2c", env=make).recipe["env"]["own_normalizers"] is False


@pytest.mark.parametrize(
    ("moves_on", "changes"),
    [
        ("reset", {}),
        ("end", {}),
        ("reset", {"evaluation__env": {"num_envs": 3}}),
        ("reset", {"env__single_instance": True}),
    ],
)
def test_evaluation_plays_each_scenario_of_an_environment_that_ignores_its_seed(train, moves_on, changes):
    env = {"id": "user_envs:Scenarios", "kwargs": {"moves_on": moves_on}}
    run = train(env=env, evaluation={"episodes": 10, "period": 200}, **changes)
    assert sorted(run.summary["eval_returns"]) == sorted([0, 1, 2, 3, 4] * 2)
    assert rlplug.evaluate(run.path, episodes=7)["returns"] == [0, 1, 2, 3, 4, 0, 1]


def test_copies_in_processes_play_different_scenarios(train):
    path = train(env__id="user_envs:Scenarios").path
    assert rlplug.evaluate(path, episodes=3, overrides={"env.subprocess": True})["returns"] == [0, 1, 2]


def test_a_seed_fixes_what_a_space_samples(train):
    first, second = (train(env__id="user_envs:Sampler", evaluation__period=it).agent for it in (0, 400))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_simulator_that_opens_once_is_explained(train):
    with pytest.raises(UserError, match=r"further copy.*BlockingIOError.*env.single_instance"):
        train(env={"id": "user_envs:Licensed", "num_envs": 1})


@pytest.mark.parametrize("quirk", ["toll", "late", "start", "grip"])
def test_a_table_that_step_contradicts_is_not_used(quirk, capsys):
    env = {"id": "user_envs:Pond", "kwargs": {"quirk": quirk}}
    with pytest.raises(UserError, match="has none that says all that its step does"):
        classical("value-iteration", env)
    assert "is not used, since" in capsys.readouterr().err
    assert classical("q-learning", env, 5000, lr=0.5, gamma=0.9).summary["eval_return_mean"] == 1


@pytest.mark.parametrize("name", ["FrozenLake8x8-v1", "Taxi-v4", "CliffWalkingSlippery-v1"])
def test_a_true_table_is_used(name):
    plan = rlplug.check("value-iteration", env=lambda: gymnasium.make(name).unwrapped)
    assert plan.recipe["algorithm"]["name"] == "value-iteration"


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        ({"grid": np.zeros((3, 2)), "gear": 0}, r"observation\['grid'\] has the shape \(3, 2\)"),
        ({"grid": np.full((2, 3), np.nan), "gear": 0}, r"observation\['grid'\] has a value that is NaN"),
        ({"grid": np.zeros((2, 3)), "gear": 2}, r"observation\['gear'\] is 2, which is not in"),
        ({"grid": np.zeros((2, 3)), "gear": 0.5}, r"observation\['gear'\] has fractions"),
        ({"grid": np.zeros((2, 3))}, r"should be a dict with \['gear', 'grid'\]"),
    ],
)
def test_an_agent_names_the_part_that_it_cannot_act_on(make_learner, agent_of, register, observation, cause):
    space = spaces.Dict({"grid": spaces.Box(-1, 1, (2, 3)), "gear": spaces.Discrete(2)})
    agent = agent_of(
        make_learner(env__id=register(observation_space=space, action_space=spaces.Discrete(2), target=0))
    )
    for method in (agent.act, agent.value):
        with pytest.raises(ValueError, match=cause):
            method(observation)


def test_an_agent_that_was_trained_with_masks_needs_one(make_learner, agent_of):
    agent = agent_of(make_learner(env__id="Taxi-v4"))
    with pytest.raises(ValueError, match="mask="):
        agent.act(7)
    assert agent.act(7, mask=[0, 0, 1, 0, 0, 0]) == 2


def test_an_image_of_floats_or_beyond_a_byte_is_refused():
    own = Spaces(spaces.Box(0, 255, (36, 36), np.uint8), spaces.Discrete(2))
    for value, cause in ((0.5, "has fractions"), (300, "no byte can hold")):
        with pytest.raises(ValueError, match=cause), warnings.catch_warnings(action="error"):
            own.check(np.full((36, 36), value))
