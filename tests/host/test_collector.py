import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

import rlplug
from rlplug_collectors.stock import TorchRLCollector


def lean(observation):
    return (observation[:, 2] > 0).long()


@pytest.mark.parametrize("mode", ["off", "trace"])
def test_batches_equal_those_of_torchrls_collector(make_setup, collector_of, mode):
    setup = make_setup(env__num_envs=3, env__max_episode_steps=40)
    policy = TensorDictModule(lean, ["observation"], ["action"])
    reference_env = setup.make_env()
    reference = Collector(
        reference_env, policy, frames_per_batch=3 * 70, auto_register_policy_transforms=False
    )
    reference_env.set_seed(5)
    reference.reset()
    ours = collector_of(setup.make_env(), policy, 70, seed=5, mode=mode)
    ends = torch.zeros(2)
    for _, batch, expected in zip(range(3), ours, reference, strict=False):
        for key in set(batch.keys(True, True)) - {"is_init"}:
            assert torch.equal(batch[key], expected[key]), key
        assert torch.equal(batch["is_init"][:, 1:], batch["next", "done"][:, :-1])
        ends += torch.stack([batch["next", "terminated"].sum(), batch["next", "truncated"].sum()])
    assert ends.all()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "ALE/Pong-v5"])
def test_environments_keep_to_their_torchrl_specs(make_setup, env_id):
    env = make_setup(env__id=env_id, env__num_envs=2).make_env()
    check_env_specs(env)
    assert env.rollout(30, break_when_any_done=False).shape == (2, 30)


def test_a_reset_is_no_transition_and_a_cut_keeps_its_true_last_observation(make_setup, collector_of):
    env = make_setup(env__id="Counter-v0", env__max_episode_steps=3, env__num_envs=1).make_env()
    policy = TensorDictModule(
        lambda seen: (seen[:, 0].long() * 0, 10 * seen), ["observation"], ["action", "value"]
    )
    batch = collector_of(env, policy, 7, next_keys=["value"]).collect()
    assert batch["observation"].flatten().tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert batch["next", "observation"].flatten().tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert batch["next", "value"].flatten().tolist() == [10, 20, 30, 10, 20, 30, 10]
    assert (batch["next", "reward"] == 1).all()
    assert not batch["next", "terminated"].any()


def test_recurrent_values_equal_those_of_each_episode_alone(make_learner):
    learner = make_learner(
        env__id="Counter-v0",
        env__max_episode_steps=3,
        env__num_envs=1,
        network__lstm=4,
        algorithm__segment_steps=4,
    )
    agent = type(learner.algorithm).make_agent(learner.setup)
    agent.load_state_dict(learner.agent_state())
    alone = []
    for count in range(4):
        alone.append(agent.value([count]))
        agent.act([count], mask=[1, 1] if count % 2 else None)
    for times in ([0, 1, 2, 0], [1, 2, 0, 1]):
        batch = learner.collector.collect()
        assert batch["state_value"].flatten().tolist() == pytest.approx([alone[t] for t in times], abs=1e-6)
        assert batch["next", "state_value"].flatten().tolist() == pytest.approx(
            [alone[t + 1] for t in times], abs=1e-6
        )
        replayed = learner.algorithm.policy(batch.exclude("state_value"))
        torch.testing.assert_close(replayed["state_value"], batch["state_value"])


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "ppo", "segment_steps": 30}, "network__lstm": 4},
        {"algorithm__name": "dqn", "env__id": "Taxi-v4"},
        {"algorithm__name": "sac", "env__id": "Pendulum-v1"},
        {"env__id": "Blackjack-v1", "env__groups": 1},
    ],
)
def test_both_collectors_give_the_same_segments_of_a_policy_that_explores(make_learner, changes):
    def segments(name):
        learner = make_learner(collector__name=name, env__num_envs=3, env__max_episode_steps=12, **changes)
        found = torch.cat([learner.collector.collect().clone() for _ in range(15)], 1)
        for key in learner.algorithm.next_keys:
            found["next", key] *= ~found["next", "terminated"]
        return found.to_dict()

    torch.testing.assert_close(segments("torchrl"), segments("vector"))


class Walk(rlplug.TensorEnv):
    """Each copy ends by reaching 3, or is cut after 4 steps."""

    def __init__(self, device="cpu"):
        super().__init__(rlplug.Spaces(spaces.Box(0, 9, (2,)), spaces.Discrete(2)), 5, device)

    def reset_tensors(self, seed):
        self.state = torch.zeros(5, 2, device=self.tensor_device)
        self.state[:, 0] = torch.arange(5) % 3
        return {"observation": self.state}

    def step_tensors(self, actions):
        last = self.state + torch.stack([actions, torch.ones_like(actions)], 1)
        terminated, truncated = last[:, 0] >= 3, last[:, 1] >= 4
        self.state = last * ~(terminated | truncated)[:, None]
        self.tally_tensors(actions.float(), terminated | truncated)
        return rlplug.Step(
            {"observation": self.state}, actions.float(), terminated, truncated, {"observation": last}
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_simulator_of_tensors_gives_what_torchrl_collects_from_it(collector_of, device, monkeypatch):
    def act(seen):
        return (seen.sum(1) % 3 != 1).long() * (seen[:, 0] != 2), 10 * seen.sum(1, keepdim=True)

    def segments(**kind):
        env, policy = Walk(device), TensorDictModule(act, ["observation"], ["action", "value"])
        collector = collector_of(
            env, policy, 7, next_keys=["value"], device=device, batch_device=device, **kind
        )
        found = torch.cat([collector.collect().clone() for _ in range(3)], 1)
        found["next", "value"] *= ~found["next", "terminated"]
        return found.to_dict(), env.take_episodes()

    expected, episodes = segments(kind=TorchRLCollector)
    monkeypatch.setattr(Walk, "step_arrays", None)
    found, own_episodes = segments()
    torch.testing.assert_close(found, expected)
    assert own_episodes == episodes
    assert expected["next"]["truncated"].any()
