"""PPO and REINFORCE."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictSequential
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

import rlplug
from rlplug.kit import advantages


@pytest.mark.parametrize("steps", [1, 2, 7, 16, 33])
def test_advantages_equal_torchrls(steps):
    torch.manual_seed(steps)
    values, later, reward = torch.randn(3, 4, steps, 1)
    done = torch.rand(4, steps, 1) < 0.2
    terminated = done & (torch.rand(4, steps, 1) < 0.5)
    after = TensorDict(state_value=later, reward=reward, done=done, terminated=terminated)
    expected = generalized_advantage_estimate(0.9, 0.8, values, later, reward, done, terminated)[0]
    torch.testing.assert_close(advantages(values, after, 0.9, 0.8), expected)


def minibatches(learner, monkeypatch, steps=1):
    """What `learn` would update on."""
    seen = []
    monkeypatch.setattr(learner, "update", lambda batch: seen.append(batch.clone()) or {"divergence": 0})
    learner.advance(0, steps)
    monkeypatch.delattr(learner, "update")
    return seen


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_ppos_gradients_equal_those_of_torchrls_own_loss(make_learner, gradients, monkeypatch, env_id):
    settings = {"segment_steps": 16, "entropy_weight": 0.1, "value_clip": 0.05, "max_grad_norm": 0}
    learner = make_learner(env__id=env_id, algorithm={"name": "ppo", **settings})
    batch = minibatches(learner, monkeypatch)[0]
    weights = learner.updates[0].weights
    weights += 0.1 * torch.randn_like(weights)
    trunks, actor, critic = learner.algorithm.policy
    oracle = ClipPPOLoss(
        ProbabilisticTensorDictSequential(trunks, *actor),
        TensorDictSequential(trunks, critic),
        entropy_coeff=0.1,
        critic_coeff=0.5,
        clip_value=0.05,
        loss_critic_type="l2",
        normalize_advantage=True,
        functional=False,
    )(batch.clone())
    assert 0 < oracle["clip_fraction"] < 1
    total = oracle["loss_objective"] + oracle["loss_critic"] + oracle["loss_entropy"]
    expected = torch.autograd.grad(total, learner.updates[0].objective.moved)
    torch.testing.assert_close(gradients(learner, batch), list(expected), rtol=1e-3, atol=1e-4)


def test_each_epoch_sees_each_step_once_in_nearly_equal_minibatches(make_learner, monkeypatch):
    settings = {"name": "ppo", "segment_steps": 10, "batch_size": 4, "epochs": 2}
    seen = minibatches(make_learner(env__id="Counter-v0", env__num_envs=1, algorithm=settings), monkeypatch)
    assert [len(batch) for batch in seen] == [4, 3, 3] * 2
    first, second = torch.cat(seen)["observation"].view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_recurrent_minibatches_replay_the_probabilities_that_were_acted_on(make_learner, monkeypatch):
    settings = {"name": "ppo", "segment_steps": 12, "batch_size": 24, "sequence_steps": 5}
    learner = make_learner(algorithm=settings, network__lstm=4, env__max_episode_steps=7)
    batch = minibatches(learner, monkeypatch, 200)[-1]
    assert batch.shape == (6, 4)
    results = learner.algorithm.loss(batch)
    assert (results["kl_approx"].item(), results["clip_fraction"].item()) == pytest.approx((0, 0), abs=1e-7)


def test_max_kl_leaves_the_segment_early(make_learner):
    learner = make_learner(algorithm={"name": "ppo", "max_kl": 1e-9, "segment_steps": 8}, run__compile="off")
    learner.advance(0, 1)
    assert learner.report().updates == 2


@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_waits_for_whole_returns(make_learner, monkeypatch, baseline):
    settings = {"name": "reinforce", "gamma": 0.5, "segment_steps": 2, "baseline": baseline}
    chain = {"id": "Chain-v0", "num_envs": 1, "kwargs": {"rewards": [0.0, 0.0, 4.0, 0.0, 8.0]}}
    rounds = minibatches(make_learner(env=chain, algorithm=settings), monkeypatch, 12)
    assert len(rounds) == 2
    for batch in rounds:
        steps = batch[batch["counts"]]
        assert steps["observation"].argmax(1).tolist() == [0, 1, 2, 3, 4]
        returns = steps["advantage"] + baseline * steps["state_value"]
        assert returns.flatten().tolist() == pytest.approx([1.5, 3, 6, 4, 8])


def test_reinforce_learns_from_an_episode_that_never_ends(make_learner):
    settings = {"name": "reinforce", "longest_episode": 32}
    learner = make_learner(env__id="Counter-v0", env__num_envs=1, algorithm=settings, run__compile="off")
    learner.advance(0, 96)
    assert learner.report().updates == 3


def test_ppo_with_an_lstm_remembers(train):
    settings = {"name": "ppo", "segment_steps": 16, "sequence_steps": 4, "lr": 0.005, "epochs": 4}
    task = {"env__id": "Recall-v0", "run__steps": 6000, "evaluation__episodes": 50}
    assert train(**task, algorithm=settings, network__lstm=16).summary["eval_return_mean"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ppo", "reinforce"])
def test_the_recipe_solves_cartpole(recipe):
    assert rlplug.run(recipe, {"trainer.accelerator": "cpu"}, quiet=True).summary["eval_return_mean"] >= 475
