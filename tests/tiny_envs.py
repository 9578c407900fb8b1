"""Environments small enough that their true values are known."""

import os
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Chain(gymnasium.Env):
    """Shows its step number, one-hot, and pays `rewards` in turn. It terminates after the last of them."""

    def __init__(self, rewards=(1.0,), actions=2):
        self.rewards = rewards
        self.observation_space = spaces.Box(0, 1, (len(rewards) + 1,))
        self.action_space = spaces.Discrete(actions)

    def look(self):
        return np.eye(len(self.rewards) + 1, dtype=np.float32)[self.time]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        return self.look(), self.rewards[self.time - 1], self.time == len(self.rewards), False, {}


class Counter(gymnasium.Env):
    """Shows its step number and always pays 1. It reuses one array, as hurried environments do."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, scale=1.0, fail_at=None, failure="raise", only_in_workers_of=None, seconds=0):
        self.seconds = seconds
        self.scale, self.fail_at, self.failure, self.total = scale, fail_at, failure, 0
        self.count = np.zeros(1, dtype=np.float32)
        if only_in_workers_of == os.getpid():
            self.fail_at = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count[0] += self.scale
        self.total += 1
        if self.seconds:
            time.sleep(self.seconds)
        if self.total == self.fail_at:
            if self.failure == "raise":
                raise OSError("the simulator caught fire")
            if self.failure == "hang":
                time.sleep(10_000)
            if self.failure == "exit":
                os._exit(7)
            return self.count, float("nan"), False, False, {}
        return self.count, 1.0, False, False, {}


class Drifting(Counter):
    """Draws from the global generators."""

    def __init__(self):
        import torch  # here, to spare the processes of the other environments

        super().__init__()
        self.draw = torch.rand

    def step(self, action):
        luck = np.random.rand() + random.random() + self.draw(()).item()
        return super().step(action)[0], luck + action, False, False, {}


class Recall(gymnasium.Env):
    """Shows a cue, then `delay` blanks. The last action earns 1 if it names the cue, and otherwise -1."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.array([2 * self.cue - 1, self.delay == 0], dtype=np.float32), {}

    def step(self, action):
        self.time += 1
        done = self.time > self.delay
        reward = (1.0 if action == self.cue else -1.0) if done else 0.0
        return np.array([0, self.time == self.delay], dtype=np.float32), reward, done, False, {}


class Aim(gymnasium.Env):
    """One step. The best action is `target`, and observations are noise from any space."""

    def __init__(self, observation_space, action_space, target):
        self.observation_space, self.action_space, self.target = observation_space, action_space, target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, -float(np.abs(np.subtract(action, self.target)).sum()), True, False, {}


for environment in (Chain, Counter, Recall):
    gymnasium.register(f"{environment.__name__}-v0", entry_point=environment)


class Paying(gymnasium.Env):
    """Pays for the action that the observation shows."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.integers(2, size=1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.shown[0]), True, False, {}
