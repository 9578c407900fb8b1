"""Simulators that step all their copies in one call, under each of Gymnasium's autoreset modes."""

import pytest
import torch

import batched_envs
import rlplug
from rlplug.testing.trial import are_equal

slow = pytest.mark.slow
MODES = ["NextStep", "SameStep", "Disabled"]
LENGTHS = torch.tensor([1, 100, 3, 2])


def counter(mode, num_envs=4, **kwargs):
    return {"id": "batched_envs:Counter", "num_envs": num_envs, "kwargs": {"mode": mode, **kwargs}}


def segments(learner, count):
    batches = []
    learner.algorithm.learn = lambda batch, _: batches.append(batch.clone())
    for _ in range(count):
        learner.advance(learner.steps, 1)
    return torch.cat(batches, 1)


@pytest.mark.parametrize("on_tensors", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_step_is_a_real_one_with_its_true_next_observation(make_learner, mode, on_tensors):
    changes = {"network__memory": "gru"} if on_tensors else {}
    learner = make_learner(env=counter(mode, on_tensors=on_tensors) | {"log_info": ["length"]}, **changes)
    steps = segments(learner, 25)
    (time, copy), after = steps["observation"].unbind(-1), steps["next"]
    assert (after["reward"] == 1).all()
    assert torch.equal(after["observation"], torch.stack([time + 1, copy], -1))
    is_over = time + 1 == LENGTHS[copy.long()]
    assert torch.equal(after["terminated"][..., 0], is_over & (copy % 2 == 0))
    assert after["done"][is_over].all() and torch.equal(steps["is_init"][:, 1:], after["done"][:, :-1])
    assert not on_tensors or not time[steps["is_init"][..., 0]].any()  # where a memory is cleared
    episodes = learner.report().episodes
    assert {it.env_index for it in episodes} == {0, 1, 2, 3}
    assert all(it.score == it.length == it.info["length"] == LENGTHS[it.env_index] for it in episodes)


@pytest.mark.parametrize("mode", MODES)
def test_a_synchronous_vector_gives_the_steps_of_single_copies(make_learner, mode):
    batched = {"id": "batched_envs:synchronous", "num_envs": 3, "kwargs": {"mode": mode}}
    plain = {"id": "Taxi-v4", "num_envs": 3, "max_episode_steps": 4}
    found, expected = (segments(make_learner(env=it), 4) for it in (batched, plain))
    assert "action_mask" in found and are_equal(found.to_dict(), expected.to_dict(), 1e-6)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@slow
def test_values_are_right_where_copies_spend_steps_on_restarting(algorithm):
    recipe = {
        "algorithm": {"name": algorithm, "gamma": 0.5},
        "env": counter("NextStep", 8),
        "network": {"normalize": False},  # or the long episodes would dwarf the steps of the short ones
        "run": {"steps": 25_000},
    }
    agent = rlplug.load(rlplug.run(recipe, quiet=True).path, "latest")
    values = [agent.value(it) for it in ([0, 0], [50, 1], [0, 2], [2, 2])]
    assert values == pytest.approx([1, 2, 1.75, 1], abs=0.1)


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_gives_each_copy_one_episode(train, mode):
    assert train(env=counter(mode), run__steps=40).summary["eval_length_mean"] == 50.5


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (counter("SameStep") | {"subprocess": True}, "a batch already"),
        (counter("SameStep") | {"wrappers": ["ClipAction"]}, "for single environments"),
        (counter("SameStep") | {"max_episode_steps": 5}, "ends its episodes itself"),
        (counter("SameStep") | {"autoreset": "next-step"}, "do not restart as under 'next-step'"),
        ({"id": "Acrobot-v1", "vectorized": True}, "no batched form"),
    ],
)
def test_what_a_batch_cannot_do_is_explained(train, env, message):
    with pytest.raises((rlplug.UserError, rlplug.TrainingError), match=message):
        train(env=env)


def test_a_simulator_of_which_only_one_can_exist_is_evaluated_filmed_and_resumed(train):
    env = {"id": "batched_envs:OnlyOne", "num_envs": 4, "single_instance": True}
    run = train(env=env, evaluation__period=100, run__log_period=100)
    assert rlplug.resume(run.path, {"run.steps": 600}, quiet=True).summary["eval_length_mean"] == 50.5
    assert rlplug.evaluate(run.path)["length_mean"] == 50.5
    frames = []
    rlplug.evaluate(run.path, episodes=1, on_frame=lambda image, rate: frames.append(image.shape))
    assert frames == [(8, 8, 3)] * 2 and not batched_envs.OnlyOne.open


@pytest.mark.parametrize(
    "env",
    [{"id": "CartPole-v1", "vectorized": True}, pytest.param({"id": "batched_envs:Pendulums"}, marks=slow)],
)
def test_a_resume_is_exact(train, env):
    whole, half = (train(env=env, run__steps=steps, run__horizon=2000) for steps in (2000, 1000))
    resumed = rlplug.resume(half.path, {"run.steps": 2000}, quiet=True)
    assert are_equal(*(rlplug.load(it.path, "latest").state_dict() for it in (whole, resumed)))


def test_without_last_observations_a_time_limit_bootstraps_from_the_one_before(make_learner):
    env = {"id": "batched_envs:Pendulums", "num_envs": 2, "kwargs": {"gives_last": False}}
    last = segments(make_learner(env=env, algorithm__segment_steps=200), 1)[:, -1]
    assert last["next", "truncated"].all() and torch.equal(last["next", "observation"], last["observation"])


def test_envpool_repeats_with_the_seed(train):
    pytest.importorskip("envpool")
    runs = [train(env={"id": "envpool:CartPole-v1", "max_episode_steps": 9}) for _ in range(2)]
    assert are_equal(*(it.agent.state_dict() for it in runs))
    assert max(runs[0].summary["eval_lengths"]) == 9


@pytest.mark.parametrize(
    ("algorithm", "steps"), [("ppo", 2e6), ("a2c", 6e6), ("dqn", 1.5e6), ("sac", 1.5e6), ("td3", 1.5e6)]
)
@slow
def test_the_defaults_learn_with_4096_environments(algorithm, steps):
    is_continuous = algorithm in ("sac", "td3")
    env = {"id": "batched_envs:Pendulums"} if is_continuous else {"id": "CartPole-v1", "vectorized": True}
    limits = {"steps": steps, "target_return": -200 if is_continuous else 475, "threads": 1}
    recipe = {"algorithm": {"name": algorithm}, "env": env | {"num_envs": 4096}, "run": limits}
    assert (
        rlplug.run(recipe, {"evaluation.period": 100_000}, quiet=True).summary["ended_by"]
        == "run.target_return"
    )
