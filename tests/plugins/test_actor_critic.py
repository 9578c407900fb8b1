import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictSequential
from torchrl.objectives import A2CLoss
from torchrl.objectives.value import GAE

import rlplug
from rlplug.kit import Categorical, Gaussian
from rlplug_actor_critic import ActorCriticSettings

VECTOR = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "images"])
def test_gradients_equal_those_of_torchrls_own_loss_and_estimator(make_learner, register, env_id):
    if env_id == "images":  # whose activations are kept from acting
        env_id = register(
            observation_space=spaces.Box(0, 255, (2, 40, 40), np.uint8),
            action_space=spaces.Discrete(3),
            target=0,
        )
    plain_sgd = {
        "optimizer": "sgd",
        "momentum": 0,
        "max_grad_norm": 0,
        "gae_lambda": 0.8,
        "segment_steps": 30,
    }
    learner = make_learner(env__id=env_id, env__max_episode_steps=17, algorithm=plain_sgd)
    batch = learner.collector.collect()
    trunks, actor, critic = learner.algorithm.policy
    actor, critic = ProbabilisticTensorDictSequential(trunks, *actor), TensorDictSequential(trunks, critic)
    raw = (
        batch.select(*learner.setup.spaces.observations, "action", "next")
        .clone()
        .exclude(("next", "state_value"))
    )
    with torch.no_grad():
        raw["state_value"] = critic(raw.copy())["state_value"]
        raw["next", "state_value"] = critic(raw["next"].copy())["state_value"]
        GAE(gamma=0.99, lmbda=0.8, value_network=None)(raw)
    oracle = A2CLoss(actor, critic, critic_coeff=0.5, loss_critic_type="l2", functional=False)(raw)
    moved = learner.updates[0].objective.moved
    expected = torch.autograd.grad(
        oracle["loss_objective"] + oracle["loss_critic"] + oracle["loss_entropy"], moved
    )

    learner.update(batch)
    flat = learner.updates[0].state.mean
    for parameter, gradient in zip(moved, expected, strict=True):
        ours = flat.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())
        torch.testing.assert_close(ours, gradient, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({"env__kwargs__rewards": [1.0]}, {(1, 0): 1}),
        ({"env__kwargs__rewards": [0.0, 0.0, 2.0]}, {(1, 0, 0, 0): 0.5, (0, 1, 0, 0): 1, (0, 0, 1, 0): 2}),
        # A time limit is no end of the world: the value is 1 / (1 - gamma).
        ({"env__id": "Counter-v0", "env__kwargs__scale": 1e-9, "env__max_episode_steps": 3}, {(0,): 2}),
    ],
)
def test_the_critic_finds_the_true_values(train, changes, values):
    settings = {"gamma": 0.5, "lr": 0.01, "lr_schedule": "linear"}
    agent = train(**{"env__id": "Chain-v0"} | changes, algorithm=settings, run__steps=9000).agent
    assert {state: agent.value(state) for state in values} == pytest.approx(values, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observation_space", "action_space", "target"),
    [
        (spaces.Discrete(3), spaces.Discrete(3, start=5), 7),
        (spaces.Tuple([spaces.Discrete(2), VECTOR]), spaces.MultiDiscrete([2, 5]), [1, 3]),
        (
            spaces.Dict(eye=spaces.Box(0, 255, (36, 36, 3), np.uint8), speed=VECTOR),
            spaces.MultiBinary(3),
            [1, 0, 1],
        ),
        (VECTOR, spaces.Box(10, 14, (2,)), [11.25, 12.75]),
    ],
)
def test_the_best_action_is_found_in_every_kind_of_space(
    train, register, observation_space, action_space, target
):
    env_id = register(observation_space=observation_space, action_space=action_space, target=target)
    steps = 30_000 if isinstance(action_space, spaces.Box) else 6000
    agent = train(env__id=env_id, run__steps=steps, evaluation__period=0).agent
    np.testing.assert_allclose(agent.act(observation_space.sample()), target, atol=0.35)


@pytest.mark.slow
def test_the_lstm_solves_a_memory_task_that_the_feed_forward_network_cannot(train):
    task = {
        "env__id": "Recall-v0",
        "run__steps": 30_000,
        "evaluation__episodes": 200,
        "evaluation__period": 0,
    }
    task |= {"algorithm": {"name": "a3c", "lr": 0.003, "segment_steps": 8}, "runner__workers": 2}
    assert train(**task, network__lstm=16).summary["eval_return_mean"] == 1
    assert abs(train(**task).summary["eval_return_mean"]) < 0.3


def test_the_a2c_recipe_solves_cartpole():
    assert rlplug.run("a2c", quiet=True).summary["eval_return_mean"] >= 475


OTHER_VALUES = {
    "algorithm__gamma": 0.5,
    "algorithm__segment_steps": 4,
    "algorithm__lr": 0.01,
    "algorithm__lr_schedule": "linear",
    "algorithm__optimizer": "rmsprop",
    "algorithm__momentum": 0.5,
    "algorithm__square_decay": 0.5,
    "algorithm__optimizer_eps": 0.1,
    "algorithm__max_grad_norm": 0,
    "algorithm__gae_lambda": 0.5,
    "algorithm__entropy_weight": 0,
    "algorithm__value_weight": 0.1,
    "algorithm__reduction": "sum",
    "algorithm__shared_trunk": True,
    "algorithm__normalize_rewards": True,
    "algorithm__initial_std": 0.5,
    "algorithm__longest_hold": 9,
    "algorithm__addons": ["rnd"],
    "algorithm__squashed_mean": True,
    "algorithm__policy_starts": 100,
    "network__init": "uniform",
    "algorithm__variance": "softplus",
    "network__hidden": [],
    "network__activation": "relu",
    "network__lstm": 3,
    "network__normalize": True,
    "env__num_envs": 2,
    "env__kwargs": {"g": 3.0},
    "env__max_episode_steps": 3,
}


def test_every_setting_changes_what_is_learned(make_learner):
    def result(**change):
        learner = make_learner(env__id="Pendulum-v1", run__compile="off", **change)
        learner.advance(0, 120)
        return learner.updates[0].weights.tolist()

    assert {f"algorithm__{key}" for key in ActorCriticSettings.model_fields} - OTHER_VALUES.keys() == {
        "algorithm__exploration_steps",
        "algorithm__bounds_weight",
        "algorithm__lr_steps",
        "algorithm__least_std",
    }
    usual = result()
    assert result() == usual
    assert [key for key, value in OTHER_VALUES.items() if result(**{key: value}) == usual] == []


def test_noise_is_held_only_at_first_and_each_sample_still_follows_the_policy(make_learner):
    learner = make_learner(
        env={"id": "Pendulum-v1", "num_envs": 100},
        algorithm={
            "name": "a2c",
            "segment_steps": 100,
            "longest_hold": 20,
            "exploration_steps": 5,
            "lr": 1e-12,
        },
    )
    batch = learner.collector.collect().clone()
    learner.advance(5, 1)
    early, late = (it["action"][..., 0] for it in (batch, learner.collector.collect()))
    repeats = [float((it.diff().abs() < 0.005).float().mean()) for it in (early, late)]
    assert repeats == pytest.approx([1 - 1 / sum(1 / n for n in range(1, 21)), 0], abs=0.05)
    assert [float(it.std()) for it in (early, late)] == pytest.approx([1, 1], abs=0.08)


@pytest.mark.parametrize("name", ["a2c", "ppo", "reinforce"])
def test_a_mean_beyond_the_bounds_has_a_penalty(make_learner, name):
    settings = {"name": name, "bounds_weight": 0.5, "lr": 1e-12, "segment_steps": 200}
    learner = make_learner(env={"id": "Pendulum-v1", "num_envs": 1}, algorithm=settings)
    head = learner.algorithm.policy[1][0].mean
    head.weight.data.zero_(), head.bias.data.fill_(-4)
    learner.advance(0, 200)
    total, count = learner.report().metrics["loss_bounds"]
    assert total / count == pytest.approx(0.5 * 3**2)


def test_distributions_agree_with_torch():
    torch.manual_seed(0)
    logits, loc, scale = torch.randn(3, 4), torch.randn(4), torch.rand(4) + 0.5
    independent = torch.distributions.Independent
    for ours, theirs in (
        (Categorical(logits), torch.distributions.Categorical(logits=logits)),
        (Categorical(logits, joint=True), independent(torch.distributions.Categorical(logits=logits), 1)),
        (Gaussian(loc, scale), independent(torch.distributions.Normal(loc, scale), 1)),
    ):
        sample, many, expected = (
            ours.sample(),
            ours.sample((40_000,)).float(),
            theirs.sample((40_000,)).float(),
        )
        torch.testing.assert_close(
            (ours.log_prob(sample), ours.entropy()), (theirs.log_prob(sample), theirs.entropy())
        )
        torch.testing.assert_close(torch.std_mean(many, 0), torch.std_mean(expected, 0), atol=0.03, rtol=0)
