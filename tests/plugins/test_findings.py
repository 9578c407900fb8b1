"""Each finding is tested by planting its cause, reading the finding, and doing as it says."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward

import rlplug


class Walk(gymnasium.Env):
    """Only the far end of a line pays."""

    observation_space, action_space = spaces.Box(0, 30, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return self.show(), {}

    def show(self):
        return np.float32([self.place])

    def step(self, action):
        self.place, self.time = max(self.place + (1 if action == 2 else -1), 0), self.time + 1
        return self.show(), float(self.place == 18), self.place == 18, self.time == 40, {}


class Aliased(Walk):
    """Three cells look alike, and the second swaps the moves, so no fixed action gets through."""

    action_space = spaces.Discrete(2)

    def show(self):
        return np.float32([1])

    def step(self, action):
        step = 1 if action == (self.place != 1) else -1
        self.place, self.time = max(self.place + step, 0), self.time + 1
        return self.show(), -1.0, self.place == 3, self.time == 100, {}


class Saving(Walk):
    """Spending pays 1 now. Saving pays 3, twenty steps later."""

    observation_space, action_space = spaces.Box(0, 30, (2,)), spaces.Discrete(2)

    def show(self):
        return np.float32([self.time, self.place])

    def step(self, action):
        self.place, self.time = self.place + int(action), self.time + 1
        reward = 1 - action + 3 * self.place * (self.time == 20) + self.np_random.normal(0, 0.1)
        return self.show(), float(reward), self.time == 20, False, {}


class Recall(Walk):
    """The cue of the first step is to be named at the third."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([0]),
            (self.time == 3) * (1.0 if action == self.cue else -1.0),
            self.time == 3,
            False,
            {},
        )


class Dose(Walk):
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        return self.show(), -(float(action[0] - 0.3) ** 2) - 0.1, True, False, {}


def cartpole(wrapper=lambda env: env, *arguments):
    return lambda: wrapper(gymnasium.make("CartPole-v1"), *arguments)


PLAIN = {"run.defaults": "plain"}
PLANTED = {
    "Observations are unscaled": ("ppo", PLAIN, cartpole(TransformObservation, lambda it: 1e4 + it, None)),
    "Rewards are unscaled": (
        "a2c",
        PLAIN | {"run.steps": 20_000},
        cartpole(TransformReward, lambda it: it / 1e6),
    ),
    "Values are diverging": (
        "dqn",
        PLAIN | {"algorithm": {"target_period": 0, "lr": 0.01}, "run.steps": 20_000},
        cartpole(),
    ),
    "Sampled play beats greedy play": ("ppo", {}, Aliased),
    "No reward seen": ("a2c", {"run.steps": 30_000}, Walk),
    "The discount's horizon is too short": ("ppo", {"algorithm.gamma": 0.5}, Saving),
    "Entropy collapsed early": (
        "a2c",
        PLAIN | {"algorithm": {"lr": 0.1, "optimizer": "rmsprop", "entropy_weight": 0}, "run.steps": 20_000},
        cartpole(),
    ),
    "Actions are saturated": (
        "ppo",
        {"algorithm.initial_std": 1000, "evaluation.deterministic": False},
        Dose,
    ),
    "The learning rate is too small": ("ppo", {"algorithm.lr": 1e-9}, Saving),
    "The critic explains nothing": ("ppo", {"algorithm.entropy_weight": 0.1}, Recall),
    "Still improving": (
        "a2c",
        {"run.steps": 20_000, "algorithm.lr": 3e-4, "algorithm.segment_steps": 5},
        cartpole(),
    ),
    "No better than random": (
        "ppo",
        {"run.steps": 5000, "algorithm.lr": 4e-5, "evaluation.deterministic": False},
        Saving,
    ),
}


def train(name, changes, env):
    usual = {"run.steps": 10_000, "run.threads": 1, "trainer.accelerator": "cpu", "evaluation.period": 0}
    return rlplug.run({"algorithm": {"name": name}}, usual | {"evaluation.episodes": 20} | changes, env=env)


@pytest.mark.parametrize("title", PLANTED)
@pytest.mark.slow
def test_a_finding_names_the_planted_cause_and_following_it_helps(title, capsys):
    name, changes, env = PLANTED[title]
    before = train(name, changes, env)
    (finding,) = before.findings()
    assert finding.startswith(f"{title}: ")
    options = finding[finding.index("--set") :]
    assert f"\n  {options}\n" in capsys.readouterr().out
    after = train(name, changes | dict(map(rlplug.parse_assignment, options.split()[1::2])), env)
    assert after.summary["eval_return_interval"][0] > before.summary["eval_return_interval"][1]


@pytest.mark.parametrize(
    ("name", "env", "best"), [("ppo", Saving, 60), ("a2c", Dose, -0.1), ("ppo", cartpole(), 500)]
)
@pytest.mark.slow
def test_a_run_at_the_best_return_has_no_findings(name, env, best):
    run = train(name, {"run.steps": 40_000}, env)
    assert run.summary["eval_return_mean"] == pytest.approx(best, rel=0.02, abs=0.02)
    assert run.findings() == []
