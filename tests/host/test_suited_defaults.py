"""Defaults that follow the spaces, under which units do not matter."""

import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rlplug
from rlplug.kit import RandomHolds
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_dqn import DqnSettings
from rlplug_dqn.algorithm import Dqn

ROOT = Path(__file__).parents[2]
REPLAYING = {"learning_starts": 64, "batch_size": 16, "steps_per_update": 8}
SHORT = {
    "a2c": {"segment_steps": 4},
    "ppo": {"segment_steps": 8, "epochs": 2},
    "reinforce": {"segment_steps": 4},
    "acer": {"learning_starts": 64, "segment_steps": 8},
    "async-q": {"target_period": 64},
    **dict.fromkeys(("dqn", "rainbow", "sac", "td3"), REPLAYING),
}


class Steering(gymnasium.Env):
    """In any units. Its plain observations are multiples of 1/8, which a shift leaves exact."""

    def __init__(self, is_continuous, scale=1.0, shift=0.0, reward_scale=1.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)
        self.scale, self.shift, self.reward_scale = scale, shift, reward_scale

    def show(self):
        self.wind = self.np_random.integers(-8, 9) / 8
        return np.float32(self.scale * (np.array([self.wind, self.time == 4, 1]) + self.shift))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.time = self.reward_scale * float(np.sum(action) * self.wind), self.time + 1
        return self.show(), reward, False, self.time == 6, {}


def learn(name, **units):
    """The training returns, and the last agent's value of one state, in plain units."""
    is_continuous = name in ("ppo", "sac", "td3")
    recipe = {"algorithm": {"name": name, **SHORT[name]}, "network": {"hidden": [8]}, "run": {"steps": 400}}
    changes = {"trainer.accelerator": "cpu", "env.num_envs": 4, "runner.name": "sync"}
    job = prepare(read_draft(recipe, changes, env=lambda: Steering(is_continuous, **units)))
    with closing(job.setup.make_learner(rlplug.Team())) as learner:
        learner.advance(0, 400)
        job.agent.load_state_dict(learner.agent_state())
        value = job.agent.value(Steering(is_continuous, **units).reset(seed=0)[0])
        return np.array([*(it.score for it in learner.report().episodes), value]) / units.get(
            "reward_scale", 1
        )


@pytest.mark.parametrize("name", SHORT)
def test_units_leave_the_learning_curve_and_the_values_as_they_were(name):
    plain = learn(name)
    magnitudes = st.integers(-9, 9).map(lambda power: 10.0**power)

    @settings(max_examples=4)
    @given(scale=magnitudes, shift=st.sampled_from([0, -16, 300]), reward_scale=magnitudes)
    def check(**units):
        np.testing.assert_allclose(learn(name, **units), plain, atol=0.02)

    check()


def resolved(name, env_id="CartPole-v1", plugins=(), **changes):
    recipe = {"algorithm": {"name": name}, "env": {"id": env_id}, "run": {"steps": 50_000}}
    return rlplug.check(
        recipe, {key.replace("__", "."): it for key, it in changes.items()}, plugins=plugins
    ).recipe


def test_defaults_follow_the_spaces_and_the_budget_and_give_way_to_an_environments_own(register):
    wide = register(
        observation_space=spaces.Box(-1, 1, (100,)), action_space=spaces.Box(-1, 1, (2,)), target=1
    )
    assert [resolved("sac", it)["network"]["hidden"] for it in ("Pendulum-v1", wide)] == [
        [128] * 2,
        [256] * 2,
    ]
    assert [resolved("ppo", it)["algorithm"]["bounds_weight"] for it in ("CartPole-v1", wide)] == [0, 0.1]
    assert resolved("dqn")["algorithm"]["exploration_steps"] == 5000
    atari = resolved("dqn", "ALE/Pong-v5", buffer__capacity=100)
    assert (atari["algorithm"]["exploration_steps"], atari["network"]["normalize"]) == (250_000, False)
    assert resolved("dqn", run__defaults="plain")["algorithm"] == {
        "name": "dqn",
        **DqnSettings().model_dump(),
    }


def test_a_setting_in_the_units_of_the_rewards_keeps_them_raw():
    assert not resolved("rainbow", algorithm__value_max=500)["algorithm"]["normalize_rewards"]
    assert resolved("rainbow", algorithm__normalize_rewards=False)["algorithm"]["value_max"] == 100


def test_a_variant_inherits_the_defaults_that_it_has_not_chosen_itself():
    class Own(DqnSettings):
        n_step: int = 7

    defaults = {"network": {"hidden": [5]}, "buffer": {"name": "uniform"}, "runner": {"name": "sync"}}
    plugin = rlplug.AlgorithmPlugin(
        name="own", summary="", settings=Own, implementation=Dqn, actions=("discrete",), defaults=defaults
    )
    tables = resolved("own", plugins=[plugin])
    assert tables["algorithm"] == resolved("dqn")["algorithm"] | {"name": "own", "n_step": 7}
    assert tables["network"]["hidden"] == [5]


@pytest.mark.parametrize("name", [*SHORT, "a3c", "gorila"])
def test_a_top_level_recipe_holds_nothing_that_is_tuned(name):
    tables = tomllib.loads((ROOT / f"recipes/{name}.toml").read_text())
    keys = {table: set(keys) for table, keys in tables.items()}
    assert keys == {"algorithm": {"name"}, "env": {"id"}, "run": {"steps", "target_return"}}


def test_a_new_run_takes_the_shape_of_its_source_and_a_stored_one_keeps_its_settings():
    folder = shutil.copytree(ROOT / "tests/formats/1/dqn", Path("old"))
    stored = rlplug.RunRecord(folder).recipe
    started = rlplug.run(
        "dqn", {"run.init_from": folder, "run.steps": 4, "evaluation.episodes": 1}, quiet=True
    )
    seen = np.float32([0, 0.1, 0.02, -0.3])
    assert started.agent.value(seen) == pytest.approx(rlplug.load(folder).value(seen))
    resumed = rlplug.resume(folder, {"run.steps": 480}, quiet=True).recipe
    for table in ("algorithm", "network"):
        assert resumed[table] | stored[table] == resumed[table]
    assert (resumed["algorithm"]["longest_hold"], resumed["algorithm"]["normalize_rewards"]) == (1, False)


def test_random_actions_are_held_for_their_share_of_the_steps_and_with_a_heavy_tail():
    torch.manual_seed(0)
    holds, rows, history = RandomHolds(50), 400, []
    data = TensorDict({"is_init": torch.zeros(rows, 1, dtype=torch.bool)}, [rows])
    for numbers in torch.arange(600.0 * rows).view(600, rows, 1):
        is_random, held = holds(data, numbers, torch.tensor(0.3))
        data[holds.KEY] = data["next", holds.KEY]
        history.append(held.where(is_random, torch.nan))
    actions = torch.cat(history, 1)
    assert 1 - actions.isnan().float().mean() == pytest.approx(0.3, abs=0.02)
    lengths = actions[~actions.isnan()].unique(return_counts=True)[1]
    assert [float((lengths >= n).float().mean()) for n in (2, 10)] == pytest.approx([1 / 2, 1 / 10], abs=0.02)
    assert lengths.max() == 50
