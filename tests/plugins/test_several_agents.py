"""PettingZoo's environments: groups, turns, absences and self-play."""

from pathlib import Path

import pytest
import torch

import rlplug
import several_agents
from rlplug.testing.trial import are_equal
from rlplug_export.command import export

slow = pytest.mark.slow
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:env"


def learn(algorithm, env, steps, changes=()):
    env_id = env if ":" in env else f"several_agents:{env}"
    recipe = {"algorithm": {"name": algorithm}, "env": {"id": env_id}, "run": {"steps": steps, "threads": 1}}
    return rlplug.run(recipe, {"evaluation.random_baseline": False, **dict(changes)}, quiet=True)


def steps_of(learner, count):
    """Each distinct step as (agent, time, reward, next time, terminated)."""
    (own,), batches = learner.learners.values(), []
    own.algorithm.learn = lambda batch, _: batches.append(batch.clone())
    learner.advance(0, count)
    steps = torch.cat(batches, 1)
    goes_on, seen, after = ~steps["next", "done"][:, :-1, 0], steps["observation"], steps["next"]
    assert torch.equal(seen[:, 1:][goes_on], after["observation"][:, :-1][goes_on])
    assert torch.equal(steps["is_init"][:, 1:], after["done"][:, :-1])
    columns = (
        seen[..., 1:].argmax(-1, True),
        seen[..., :1],
        after["reward"],
        after["observation"][..., :1],
        after["terminated"],
    )
    return set(map(tuple, torch.cat(columns, -1).flatten(0, 1).int().tolist()))


@pytest.mark.parametrize("algorithm", ["a2c", "dqn"])
def test_an_agent_has_steps_only_while_it_takes_part(make_learner, algorithm):
    learner = make_learner(algorithm__name=algorithm, env={"id": "several_agents:Shifts", "num_envs": 2})
    stays, joins = ({(agent, t, 1, t + 1, 0) for t in range(first, 5)} for agent, first in ((0, 0), (2, 3)))
    assert steps_of(learner, 600) == stays | joins | {(1, 0, 1, 1, 0), (1, 1, 1, 2, 1)}
    assert {(it.score, it.length) for it in learner.report().episodes} == {(3, 5)}


@pytest.mark.parametrize("algorithm", ["a2c", "dqn"])
def test_a_move_earns_all_that_is_paid_before_the_next_one(make_learner, algorithm):
    first = {
        (0, 0, 1, 1, 0),
        (0, 1, 5, 3, 0),
        (0, 3, 4, 4, 0),
        (0, 4, 11, 6, 0),
        (0, 6, 7, 7, 0),
        (0, 7, 17, 9, 1),
    }
    second = {(1, 2, 12, 5, 0), (1, 5, 21, 8, 0), (1, 8, 9, 9, 1)}
    env = {"id": "several_agents:Turns", "num_envs": 2}
    assert steps_of(make_learner(algorithm__name=algorithm, env=env), 400) == first | second
    cut = steps_of(make_learner(algorithm__name=algorithm, env=env | {"max_episode_steps": 4}), 400)
    assert cut == {(0, 0, 1, 1, 0), (0, 1, 5, 3, 0), (0, 3, 4, 4, 0), (1, 2, 7, 4, 0)}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@slow
def test_leaving_ends_the_returns_and_a_time_limit_does_not(algorithm):
    agent = rlplug.load(learn(algorithm, "Shifts", 25_000, {"algorithm.gamma": 0.5}).path, "latest")
    values = agent.value({"worker_0": [3], "worker_1": [0]})
    assert values["worker_1"] == pytest.approx(1.5, abs=0.1) and values["worker_0"] > 1.7


@pytest.mark.parametrize(
    "algorithm", ["ppo", pytest.param("a2c", marks=slow), pytest.param("dqn", marks=slow)]
)
def test_a_shared_policy_finds_the_optimum_of_a_matrix_game(algorithm):
    run = learn(algorithm, "Matrix", 6000)
    assert run.summary["eval_return_mean"] == run.summary["eval_return_of_player"] == 1
    assert rlplug.load(run.path).act({"player_0": [0], "player_1": [0]}) == {"player_0": 2, "player_1": 0}


@slow
def test_one_agent_learns_as_it_does_alone():
    changes = {"run.target_return": 475, "evaluation.period": 5000}
    assert learn("ppo", "Alone", 60_000, changes).summary["ended_by"] == "run.target_return"


@slow
def test_groups_have_their_own_algorithms_metrics_and_exports():
    groups = {"driver": {"algorithm": {"name": "sac", "learning_starts": 200}, "network": {"hidden": [32]}}}
    run = learn("dqn", "Guide", 5000, {"env.agent_groups": groups, "algorithm.learning_starts": 200})
    assert run.summary["eval_return_of_guide"] == 3 and run.summary["eval_return_of_driver"] > 2.6
    assert {"loss_of_guide", "loss_critic_of_driver", "episode_return_of_driver"} <= run.metrics[-1].keys()
    assert rlplug.evaluate(run.path)["returns"] == run.summary["eval_returns"]
    export(run.path, [Path("policy.pt2")])
    assert torch.export.load("policy-guide.pt2").module()(torch.tensor([2, 1]))[0].tolist() == [2, 1]
    fixed = {"driver": {"policy": str(run.path)}}
    assert learn("a2c", "Guide", 100, {"env.agent_groups": fixed}).summary["eval_return_of_driver"] > 2.6


def test_a_group_can_follow_a_function_and_a_critic_can_read_the_state():
    changes = {"env.agent_groups.guide.policy": "several_agents:name_it", "critic.reads": ["state"]}
    run = learn("ppo", "Guide", 600, changes)
    assert run.summary["eval_return_of_guide"] == 3
    assert run.score == pytest.approx(run.summary["eval_return_of_driver"]) != 3
    agent = rlplug.load(run.path)
    assert agent.act({"guide": 1, "driver": [0.5]}).keys() == {"driver"}
    values = [agent.value({"driver": [0.5]}, state=[*it, 0.5])["driver"] for it in ([1, 0, 0], [0, 1, 0])]
    assert values[0] != values[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.agent_groups.all.agents": ["*"]}, "unlike spaces"),
        ({"env.agent_groups.a.agents": ["gide"]}, "Did you mean 'guide'"),
        ({"env.agent_groups.drivers.policy": "random"}, "Did you mean 'driver'"),
        ({"env.agent_groups.guide.algorithm.lrr": 1}, "group guide: algorithm.lrr: unknown key"),
        ({"algorithm.name": "dqn"}, "dqn cannot take the continuous actions"),
        ({"algorithm.name": "a3c"}, "for several agents"),
        ({"env.opponent": "random"}, "is for self-play"),
        ({"env.id": "CartPole-v1", "env.self_play": True}, "CartPole-v1 has one"),
    ],
)
def test_mistakes_are_explained(make_setup, changes, message):
    with pytest.raises(rlplug.UserError, match=message):
        make_setup(**{"env.id": "several_agents:Guide"} | changes)


def test_an_episode_is_filmed():
    frames = []
    run = learn("a2c", "Shifts", 100)
    rlplug.evaluate(run.path, episodes=1, on_frame=lambda image, rate: frames.append(image[0, 0, 0]))
    assert frames == list(range(6)) and several_agents.Shifts.limit == 5


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("a2c", TIC_TAC_TOE, {}),
        pytest.param("dqn", "Shifts", {"network.memory": "gru"}, marks=slow),
        pytest.param("ppo", "mpe2.simple_adversary_v3:parallel_env", {"critic.reads": ["state"]}, marks=slow),
        pytest.param("ppo", TIC_TAC_TOE, {"trainer.devices": 2}, marks=slow),
    ],
)
def test_a_resume_is_exact(algorithm, env, changes):
    changes |= {"run.horizon": 6000, "evaluation.episodes": 2}
    whole, half = (learn(algorithm, env, steps, changes) for steps in (6000, 2500))
    resumed = rlplug.resume(half.path, {"run.steps": 6000}, quiet=True)
    assert are_equal(*(rlplug.load(it.path, "latest").state_dict() for it in (whole, resumed)))


@slow
def test_self_play_is_found_and_rated():
    run = learn("ppo", TIC_TAC_TOE, 60_000, {"evaluation.episodes": 100})
    summary = run.summary
    assert (
        run.recipe["env"]["self_play"] and summary["eval_wins"] > 80 and summary["eval_elo_vs_random"] > 250
    )
    mirror = rlplug.evaluate(run.path, overrides={"env.opponent": str(run.path)})
    assert mirror["score_percent"] == 50
