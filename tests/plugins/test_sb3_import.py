"""Models that the real Stable-Baselines3 writes act alike once they are imported."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import rlplug
from rlplug_export.program import Exported
from rlplug_sb3.command import import_model

slow = pytest.mark.slow
VECTOR, IMAGE = spaces.Box(-30, 50, (2, 2)), spaces.Box(0, 255, (36, 40, 3), np.uint8)
BOTH = spaces.Dict(a=VECTOR, b=IMAGE, c=spaces.Discrete(3))
BOX, CHOICE = spaces.Box(np.float32([0, -3]), np.float32([1, 5])), spaces.Discrete(4)


class Noise(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 5.0, self.np_random.random() < 0.3, False, {}


class Halves(BaseFeaturesExtractor):
    def __init__(self, space, features_dim):
        super().__init__(space, features_dim)
        self.layer = torch.nn.Linear(2, features_dim)

    def forward(self, observations):
        return self.layer(observations).sum(1)


def saved(register, algorithm, observations, actions, policy="MlpPolicy", normalize=None, **options):
    env_id = register(Noise, observations=observations, actions=actions)
    env = make_vec_env(lambda: gymnasium.make(env_id), seed=0)
    env = env if normalize is None else VecNormalize(env, clip_obs=1.2, **normalize)
    own = {"PPO": {"n_steps": 16, "batch_size": 16}, "A2C": {}}.get(
        algorithm, {"buffer_size": 99, "learning_starts": 12, "batch_size": 4}
    )
    model = getattr(sb3, algorithm)(policy, env, seed=0, policy_kwargs=options, **own).learn(16)
    for parameter in model.policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save("model")
    if normalize is not None:
        env.save("statistics.pkl")
    return model, env, env_id


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "options"),
    [
        (
            "PPO",
            VECTOR,
            BOX,
            {"normalize": {}, "net_arch": {"pi": [8], "vf": [4, 6]}, "activation_fn": torch.nn.ELU},
        ),
        ("SAC", VECTOR, BOX, {"normalize": {}, "net_arch": [8, 8]}),
        *(
            pytest.param(*it, marks=slow)
            for it in [
                ("PPO", IMAGE, spaces.MultiDiscrete([2, 4]), {"policy": "CnnPolicy"}),
                (
                    "A2C",
                    BOTH,
                    spaces.MultiBinary(3),
                    {"policy": "MultiInputPolicy", "normalize": {"norm_obs_keys": ["a"]}},
                ),
                ("DQN", spaces.Box(0, 255, (7, 6, 3), np.uint8), CHOICE, {}),
                ("DQN", BOTH, CHOICE, {"policy": "MultiInputPolicy"}),
                ("TD3", IMAGE, BOX, {"policy": "CnnPolicy", "net_arch": [8]}),
                ("SAC", BOTH, BOX, {"policy": "MultiInputPolicy", "net_arch": [8]}),
                ("A2C", spaces.MultiDiscrete([3, 2]), CHOICE, {"net_arch": []}),
            ]
        ),
    ],
)
def test_an_imported_model_gives_the_same_actions_and_can_go_on(
    register, algorithm, observations, actions, options
):
    model, env, env_id = saved(register, algorithm, observations, actions, **options)
    is_normalized = "normalize" in options
    import_model(Path("model.zip"), env_id, Path("run"), Path("statistics.pkl") if is_normalized else None)
    agent = rlplug.load("run")
    for observation in (observations.sample() for _ in range(30)):
        seen = env.normalize_obs(observation) if is_normalized else observation
        expected = model.predict(seen, deterministic=True)[0]
        assert np.asarray(agent.act(observation), float) == pytest.approx(expected.astype(float), abs=1e-5)
    if algorithm == "DQN":
        expected = model.q_net(model.policy.obs_to_tensor(observation)[0])[0].detach().numpy()
        assert agent.action_values(observation) == pytest.approx(expected, abs=1e-5)
    if algorithm == "TD3":
        Exported(agent)
    changes = {"run.steps": 40} | ({"algorithm.batch_size": 4} if algorithm != "A2C" else {})
    assert rlplug.resume("run", changes, quiet=True).summary["steps"] >= 40


def test_what_cannot_be_carried_over_is_named(register):
    extractor = {"features_extractor_class": Halves, "features_extractor_kwargs": {"features_dim": 3}}
    *_, env_id = saved(register, "A2C", VECTOR, BOX, normalize={}, net_arch=[4], **extractor)
    with pytest.raises(rlplug.UserError, match="--normalize"):
        import_model(Path("model.zip"), env_id, Path("run"))
    with pytest.raises(rlplug.UserError, match=r"features.extractor"):
        import_model(Path("model.zip"), env_id, Path("run"), Path("statistics.pkl"))
    saved(register, "A2C", VECTOR, BOX)
    with pytest.raises(rlplug.UserError, match="observation space is a Box"):
        import_model(Path("model"), "Pendulum-v1", Path("run"))
    assert not Path("run").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_pickle_runs_nothing(register):
    *_, env_id = saved(register, "A2C", VECTOR, CHOICE)
    Path("trap.pkl").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(rlplug.UserError, match="cannot be read as a VecNormalize"):
        import_model(Path("model.zip"), env_id, Path("run"), Path("trap.pkl"))
    assert not Path("sprung").exists()
