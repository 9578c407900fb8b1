import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.distributions import Normal

import rlplug
from rlplug_acer.maths import retrace, trust_region


def column(*values):
    return torch.tensor(values).view(1, -1, 1)


def after(rewards, values, done, terminated):
    columns = {"reward": rewards, "state_value": values, "done": done, "terminated": terminated}
    return TensorDict({key: column(*value) for key, value in columns.items()})


NO, YES = False, True


@pytest.mark.parametrize(
    ("done", "terminated", "expected"),
    [
        # Backwards: 3 + 8 / 2 = 7; 2 + (4 + (7 - 3) / 4) / 2 = 4.5; 1 + (2 + (4.5 - 2) / 2) / 2 = 2.625.
        ((NO, NO, NO), (NO, NO, NO), [2.625, 4.5, 7]),
        ((NO, YES, NO), (NO, NO, NO), [2.5, 4, 7]),
        ((NO, YES, YES), (NO, YES, YES), [2, 2, 3]),
    ],
)
def test_retrace_matches_values_worked_by_hand(done, terminated, expected):
    later = after((1.0, 2.0, 3.0), (2.0, 4.0, 8.0), done, terminated)
    assert retrace(column(1.0, 2.0, 3.0), column(0.9, 0.5, 0.25), later, 0.5).flatten().tolist() == expected


def test_the_trust_region_matches_values_worked_by_hand():
    ascent, k = torch.tensor([[3.0, 4.0], [3.0, -4.0]]), torch.tensor([1.0, 2.0])
    # k . g = 11, so (11 - 1) / 5 times k comes off. The second row moves toward the average already.
    assert trust_region(ascent, k, 1).tolist() == [[1, 0], [3, -4]]


def replayed(make_learner, env_id, **settings):
    """A learner whose weights have moved since it collected the batch, and the parts of its loss."""
    settings = {"name": "acer", "trust_region": 0, "max_grad_norm": 0, "truncation": 1.1} | settings
    learner = make_learner(env__id=env_id, env__max_episode_steps=9, algorithm=settings, run__compile="off")
    batch = learner.collector.collect().clone()
    learner.updates[0].weights.add_(0.1 * torch.randn_like(learner.updates[0].weights))
    policy = learner.algorithm.policy
    batch["next", "state_value"] = policy(batch["next"].copy())["state_value"].detach()
    return learner, batch, policy.critic, *policy.evaluate(batch.copy())


def test_the_discrete_gradient_is_that_of_the_papers_objective(make_learner, gradients):
    learner, batch, critic, features, pi = replayed(make_learner, "CartPole-v1")
    taken, q = batch["action"].unsqueeze(-1), critic.linear(features)
    with torch.no_grad():
        rho, v = pi / batch["statistics"], (pi * q).sum(-1, keepdim=True)
        target = retrace(q.gather(-1, taken), rho.gather(-1, taken).clamp(max=1), batch["next"], 0.99)
        truncated = rho.gather(-1, taken).clamp(max=1.1) * (target - v)
        corrections = pi * (1 - 1.1 / rho).clamp(min=0) * (q - v)
    assert corrections.any()
    gain = truncated * pi.gather(-1, taken).log() + ((corrections - 0.01 * pi) * pi.log()).sum(
        -1, keepdim=True
    )
    loss = 0.25 * (q.gather(-1, taken) - target).square().mean() - gain.mean()
    expected = torch.autograd.grad(loss, learner.updates[0].objective.moved)
    torch.testing.assert_close(gradients(learner, batch), list(expected), rtol=1e-3, atol=1e-5)


def test_the_continuous_gradient_is_that_of_the_papers_objective(make_learner, gradients):
    learner, batch, critic, features, mean = replayed(make_learner, "Pendulum-v1")
    torch.manual_seed(0)
    fresh, *others = (mean + 0.3 * torch.randn(6, *mean.shape)).detach()

    def advantage(action):
        return critic.advantage((critic.from_features(features) + critic.from_action(action)).relu())

    v, pi, mu = critic.value(features), Normal(mean, 0.3), Normal(batch["statistics"], 0.3)
    q, fresh_q = (v + advantage(it) - sum(map(advantage, others)) / 5 for it in (batch["action"], fresh))
    with torch.no_grad():
        rho, fresh_rho = ((pi.log_prob(it) - mu.log_prob(it)).exp() for it in (batch["action"], fresh))
        target, opc = (retrace(q, c, batch["next"], 0.99) for c in (rho.clamp(max=1), torch.ones_like(rho)))
        v_target = rho.clamp(max=1) * (target - q) + v
        weights = rho.clamp(max=1.1) * (opc - v), (1 - 1.1 / fresh_rho).clamp(min=0) * (fresh_q - v)
    gain = weights[0] * pi.log_prob(batch["action"]) + weights[1] * pi.log_prob(fresh)
    loss = 0.25 * ((q - target).square() + (v - v_target).square()).mean() - gain.mean()
    expected = torch.autograd.grad(loss, learner.updates[0].objective.moved, materialize_grads=True)
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(learner, batch), list(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (3,))])
def test_the_kl_gradient_is_that_of_torchs_divergence(make_learner, register, action_space):
    env_id = register(observation_space=spaces.Discrete(2), action_space=action_space, target=0)
    head = make_learner(env__id=env_id, algorithm__name="acer").algorithm.policy.actor.head
    average, now = torch.tensor([0.2, 0.3, 0.5]), torch.tensor([0.6, 0.1, 0.3], requires_grad=True)
    if isinstance(action_space, spaces.Box):
        divergence = torch.distributions.kl_divergence(Normal(average, 0.3), Normal(now, 0.3))
    else:
        divergence = torch.nn.functional.kl_div(now.log(), average, reduction="sum")
    expected = torch.autograd.grad(divergence.sum(), now)[0]
    torch.testing.assert_close(head.kl_gradient(now, average), expected, rtol=1e-4, atol=0)


def test_the_average_policy_trails_the_policy_and_replays_follow_the_ratio(make_learner):
    settings = {"name": "acer", "average_decay": 0.75, "learning_starts": 2, "segment_steps": 2}
    learner = make_learner(algorithm=settings, env__num_envs=1)
    loss, key = learner.algorithm.loss, ("head", "linear", "weight")
    before = loss.actor_network_params[key].clone()
    learner.advance(0, 2)
    expected = 0.75 * before + 0.25 * loss.actor_network_params[key]
    torch.testing.assert_close(loss.target_actor_network_params[key], expected)
    learner.advance(2, 400)
    assert learner.report().updates == pytest.approx(200 * 5, rel=0.1)


def test_sequences_are_consecutive_and_keep_what_the_policy_stored(make_learner):
    learner = make_learner(
        algorithm={"name": "acer", "segment_steps": 4},
        env={"id": "Counter-v0", "num_envs": 2, "max_episode_steps": 5},
        network__lstm=2,
        buffer__capacity=21,
    )
    history = []
    for _ in range(7):
        history.append(learner.collector.collect().clone())
        learner.buffer.extend(history[-1])
    history = torch.cat(history, 1).exclude(("next", "truncated"))
    found = set()
    for sequence in learner.buffer.sample(200).select(*history.keys(True, True)):
        windows = ((env, t) for env in range(2) for t in range(25) if 2 * t + env >= 56 - 21)
        found.add(next((env, t) for env, t in windows if (history[env, t : t + 4] == sequence).all()))
    assert len(found) >= 8  # the two environments can be alike


@pytest.mark.slow
@pytest.mark.parametrize("runner", [{"name": "sync"}, {"name": "hogwild", "workers": 2}])
def test_it_balances_cartpole_on_both_runners(runner):
    changes = {"runner": runner, "run.target_return": 200, "trainer.accelerator": "cpu"}
    assert rlplug.run("acer", changes, quiet=True).summary["eval_return_mean"] >= 150


@pytest.mark.parametrize(("name", "buffer"), [("acer", "uniform"), ("dqn", "sequence")])
def test_a_buffer_of_the_wrong_kind_is_refused(make_setup, name, buffer):
    with pytest.raises(rlplug.UserError, match=f"buffer.name: {name} replays"):
        make_setup(algorithm__name=name, buffer__name=buffer)
