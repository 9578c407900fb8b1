"""`env.transforms`, against TorchRL's own `TransformedEnv` around the same environment."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torchrl import envs

import rlplug
from rlplug_export.program import Exported

SCALED = {"name": "ObservationNorm", "loc": 0.5, "scale": 3.0}
CHAINS = {
    "frames": ("CartPole-v1", [SCALED, "CatFrames", {"name": "RewardScaling", "loc": 1, "scale": 2}]),
    "statistics": ("CartPole-v1", ["VecNormV2", "StepCounter", "RewardSum", "InitTracker"]),
    "actions": ("Pendulum-v1", [{"name": "ActionDiscretizer", "num_intervals": 5, "categorical": True}]),
    "time": (
        "CartPole-v1",
        ["StepCounter", {"name": "CatTensors", "in_keys": ["observation", "step_count"], "del_keys": False}],
    ),
}


def test_training_sees_what_torchrls_transformed_environment_gives(make_learner, make_setup):
    sizes = {"env__num_envs": 3, "env__max_episode_steps": 11, "algorithm__segment_steps": 40}
    learner = make_learner(env__transforms=[*CHAINS["frames"][1], {"name": "VecNormV2", "decay": 1}], **sizes)
    batch, keys = learner.collector.collect(), {"in_keys": ["observation"]}
    chain = envs.ObservationNorm(0.5, 3.0, **keys), envs.CatFrames(4, -1, **keys), envs.RewardScaling(1, 2)
    oracle = envs.TransformedEnv(make_setup(**sizes).make_env(), envs.Compose(*chain))
    plain = make_learner(env__transforms=CHAINS["frames"][1], **sizes).collector.collect()
    oracle.set_seed(learner.setup.seed("environments"))
    actions = iter(plain["action"].unbind(1))
    expected = oracle.rollout(
        40, TensorDictModule(lambda _: next(actions), ["observation"], ["action"]), break_when_any_done=False
    )
    for key in ("observation", ("next", "observation"), ("next", "reward"), ("next", "done")):
        torch.testing.assert_close(plain[key], expected[key])
    assert batch["observation"][:, 20:].std() == pytest.approx(1, abs=0.4)
    assert all(it.score == it.length for it in learner.report().episodes)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.slow
def test_evaluation_the_loaded_agent_and_its_export_all_apply_them(train, name):
    env_id, transforms = CHAINS[name]
    run = train(env__id=env_id, env__transforms=transforms, env__max_episode_steps=15)
    assert rlplug.evaluate(run.path)["returns"] == run.summary["eval_returns"]
    agent, env = rlplug.load(run.path), gymnasium.make(env_id)
    exported = Exported(rlplug.load(run.path))
    for seed in range(2):
        agent.reset()
        observation, memory = env.reset(seed=seed)[0], None
        for _ in range(6):
            action, value, memory = exported.program.module()(
                *exported.raw.tensors(observation, None, memory)
            )
            assert (
                agent.value(observation) == agent.value(observation) == pytest.approx(value.item(), abs=1e-5)
            )
            assert agent.act(observation) == pytest.approx(action[0].numpy())
            observation = env.step(action[0].numpy())[0]


def test_the_agent_values_an_observation_as_training_did(make_learner):
    learner = make_learner(env__transforms=CHAINS["frames"][1], env__num_envs=1, algorithm__segment_steps=60)
    batch = learner.collector.collect()[0]
    agent = type(learner.algorithm).make_agent(learner.setup)
    agent.load_state_dict(learner.agent_state())
    assert batch["is_init"].sum() > 1
    for step in batch:
        if step["is_init"]:
            agent.reset()
        raw = ((step["observation"][-4:] - 0.5) / 3).numpy()
        assert agent.value(raw) == pytest.approx(step["state_value"].item(), abs=1e-5)
        agent.act(raw)


class Faraway(gymnasium.Env):
    """Pays for saying whether a reading near 5,000 is above it. The other part is noise."""

    observation_space = spaces.Dict(reading=spaces.Box(0, 1e4, (1,), np.float64), noise=spaces.Discrete(3))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = {"reading": 5000 + self.np_random.choice([-30.0, 30.0], 1), "noise": 1}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == (self.shown["reading"][0] > 5000)), True, False, {}


def test_running_statistics_are_saved_frozen_and_handed_on(train, register):
    changes = {
        "env__id": register(Faraway),
        "env__transforms": [{"name": "VecNormV2", "in_keys": ["reading"], "decay": 1}],
    }
    run = train(run__steps=3000, algorithm__lr=0.01, **changes)
    for path in (run.path, train(run__steps=40, run__init_from=str(run.path), **changes).path):
        agent = rlplug.load(path)
        assert [agent.act({"reading": [it], "noise": 0}) for it in [5030] * 300 + [4970]] == [1] * 300 + [0]


def test_torchrls_usual_chain_for_images_gives_a_stack_of_bytes(make_learner, register):
    env_id = register(
        observation_space=spaces.Box(0, 255, (60, 80, 3), np.uint8), action_space=spaces.Discrete(2), target=1
    )
    chain = ["ToTensorImage", "GrayScale", "CatFrames"]
    pixels = make_learner(env__id=env_id, env__transforms=chain).collector.collect()["pixels"]
    assert (pixels.shape[2:], pixels.dtype) == ((60, 80, 4), torch.uint8)


class Forgetful(envs.ObservationTransform):
    def __init__(self):
        super().__init__(in_keys=["observation"], out_keys=["observation"])
        self.calls = 0

    def _apply_transform(self, observation):
        self.calls += 1
        return observation + self.calls

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["CatFrame"], "Did you mean 'CatFrames'"),
        ([{"name": "CatFrames", "in_keys": ["speed"]}], "whose entries are 'observation'"),
        ([{"name": "StepCounter", "max_steps": 5}], "env.max_episode_steps"),
        ([{"name": "FrameSkipTransform", "frame_skip": 2}], "steps or resets the environment itself"),
        (["here:Forgetful"], "a saved agent would lack"),
        ([{"name": "VecNormV2", "reduce_batch_dims": False}], "a saved agent would lack"),
    ],
)
def test_a_transform_that_cannot_work_is_refused_before_the_run(make_setup, here, changes, cause):
    with pytest.raises(rlplug.UserError, match=f"env.transforms: .*{cause}"):
        make_setup(env__transforms=changes)


def test_someone_elses_transforms_need_trust(train, monkeypatch):
    path = train(env__transforms=["CatFrames"]).path
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another").resolve()))
    with pytest.raises(rlplug.UserError, match=r"CatFrames.*--trust"):
        rlplug.load(path)
