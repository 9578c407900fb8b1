"""SAC and TD3."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.modules import TanhNormal
from torchrl.objectives import SACLoss

import rlplug
from rlplug.kit import SquashedGaussian


def small(make_learner, name, **settings):
    settings = {"name": name, "learning_starts": 20, "batch_size": 8} | settings
    return make_learner(algorithm=settings, env__id="Pendulum-v1", network__hidden=[8], run__compile="off")


def test_the_squashed_gaussian_agrees_with_torchrls():
    torch.manual_seed(0)
    loc, log_scale = torch.randn(2, 50, 3) / 2
    action, log_prob = SquashedGaussian(loc, log_scale - 1).rsample_and_log_prob()
    expected = TanhNormal(loc, (log_scale - 1).exp()).log_prob(action)
    torch.testing.assert_close(log_prob, expected, rtol=1e-3, atol=1e-3)
    assert SquashedGaussian(loc + 1e3, log_scale).rsample_and_log_prob()[1].isfinite().all()


def test_sacs_gradients_equal_those_of_torchrls_own_forward(make_learner, gradients):
    learner = small(make_learner, "sac")
    learner.advance(0, 20)
    sample, loss = learner.buffer.sample(8), learner.algorithm.loss
    torch.manual_seed(0)
    oracle = SACLoss.forward(loss, sample.clone())
    total = (oracle["loss_qvalue"] / 2 + oracle["loss_actor"] + oracle["loss_alpha"]).mean()
    expected = torch.autograd.grad(total, learner.updates[0].objective.moved)
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(learner, sample), list(expected))


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_importance_weights_reach_the_critics(make_learner, gradients, name):
    def critics_gradient(reward):
        learner = small(make_learner, name)
        learner.advance(0, 20)
        sample = learner.buffer.sample(2)
        sample["priority_weight"][1], sample["next", "reward"][1] = 0, reward
        return gradients(learner, sample)

    torch.testing.assert_close(critics_gradient(0), critics_gradient(100))


def test_td3_moves_its_actor_and_targets_at_every_second_update(make_learner):
    learner = small(make_learner, "td3", target_rate=0.25)
    loss = learner.algorithm.loss

    def state():
        names = ("qvalue_network", "actor_network", "target_qvalue_network", "target_actor_network")
        tables = (getattr(loss, f"{name}_params") for name in names)
        return [torch.cat([it.flatten() for it in table.values(True, True)]) for table in tables]

    learner.advance(0, 20)
    before = state()
    learner.advance(20, 1)
    assert list(map(torch.equal, before, state())) == [False, True, True, True]
    learner.advance(21, 1)
    critics, actor, *targets = state()
    assert not torch.equal(actor, before[1])
    torch.testing.assert_close(targets, [before[0].lerp(critics, 0.25), before[1].lerp(actor, 0.25)])


def test_actions_are_uniform_until_learning_starts(make_learner):
    actions = small(make_learner, "td3", segment_steps=400).collector.collect()["action"]
    assert (actions.mean().item(), actions.var().item()) == pytest.approx((0, 1 / 3), abs=0.07)


def test_what_cannot_work_is_refused(make_setup, register):
    unbounded = {"observation_space": spaces.Discrete(2), "action_space": spaces.Box(-np.inf, np.inf, (1,))}
    with pytest.raises(rlplug.UserError, match="sac needs finite bounds"):
        make_setup(algorithm__name="sac", env__id=register(**unbounded, target=0))


@pytest.mark.slow
def test_the_sac_recipe_swings_up_the_pendulum():
    assert rlplug.run("sac", quiet=True).summary["eval_return_mean"] >= -200
