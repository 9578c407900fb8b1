import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from rlplug.gradient.collector import VectorCollector


def lean(observation):
    return (observation[:, 2] > 0).long()


@pytest.mark.parametrize("mode", ["off", "trace"])
def test_batches_equal_those_of_torchrls_collector(make_setup, mode):
    setup = make_setup(env__num_envs=3, env__max_episode_steps=40)
    policy = TensorDictModule(lean, ["observation"], ["action"])
    reference_env = setup.make_env()
    reference = Collector(
        reference_env, policy, frames_per_batch=3 * 70, auto_register_policy_transforms=False
    )
    reference_env.set_seed(5)
    reference.reset()
    ours = VectorCollector(setup.make_env(), policy, 70, seed=5, mode=mode)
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


def test_a_reset_is_no_transition_and_a_cut_keeps_its_true_last_observation(make_setup):
    env = make_setup(env__id="Counter-v0", env__max_episode_steps=3, env__num_envs=1).make_env()
    policy = TensorDictModule(
        lambda seen: (seen[:, 0].long() * 0, 10 * seen), ["observation"], ["action", "value"]
    )
    batch = VectorCollector(env, policy, 7, next_keys=["value"]).collect()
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
