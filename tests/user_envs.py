"""Environments with the quirks that users' own have. Unless one says otherwise, the best return is 8."""

import fcntl
import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv

UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), np.float64)


class Signal(gymnasium.Env):
    """Shows one of two signals at each of 8 steps, and pays 1 for the matching action. Chance earns 4."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, **ignored):
        self.ignored = ignored

    def view(self, signal):
        return np.float32([2 * signal - 1])

    def reward(self, action):
        return float(action == self.signal)

    def look(self):
        self.signal = int(self.np_random.integers(2))
        return self.view(self.signal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, self.time = self.reward(action), self.time + 1
        return self.look(), reward, self.time == 8, False, {}


class Lamps(Signal):
    """The variable LAMPS lists its keys, in their order. With "pid" each process has its own order."""

    def __init__(self):
        names = os.environ["LAMPS"].split()
        names = ["red", "green"][:: 1 if os.getpid() % 2 else -1] if names == ["pid"] else names
        self.observation_space = spaces.Dict([(name, spaces.Box(0, 1, (1,))) for name in names])

    def view(self, signal):
        return {name: np.float32([signal == (name == "green")]) for name in self.observation_space}


class Timestamp(Signal):
    observation_space = UNBOUNDED

    def __init__(self, now=1.8e9, change=5.0):
        self.now, self.change = now, change

    def view(self, signal):
        return np.array([self.now + self.change * signal, 0.5])


class Glitch(Signal):
    """The sensor that carries the signal gives one wild reading."""

    observation_space = UNBOUNDED

    def __init__(self, size, at):
        self.size, self.left = size, at

    def view(self, signal):
        self.left -= 1
        return np.array([self.size if self.left == 0 else signal, 0.0])


class TileMap(Signal):
    def __init__(self, low=0, high=2):
        self.low, self.observation_space = low, spaces.Box(low, high, (36, 36), np.uint8)

    def view(self, signal):
        tiles = np.full((36, 36), self.low, np.uint8)
        tiles[8:14, 4 + 20 * signal : 10 + 20 * signal] += 1
        return tiles


class Order(Signal):
    def __init__(self, low=0.0, high=np.inf, best=1.0):
        self.best, self.action_space = best, spaces.Box(low, high, (1,))

    def reward(self, action):
        return 1 - abs(float(action[0]) - self.best)


class Scenarios(Signal):
    """Goes through five scenarios, worth 0 to 4, whatever its seed."""

    def __init__(self, moves_on="reset"):
        self.moves_on, self.count = moves_on, -(moves_on == "reset")

    def reset(self, **kwargs):
        self.count += self.moves_on == "reset"
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        reward = self.count % 5 * terminated
        self.count += terminated and self.moves_on == "end"
        return observation, reward, terminated, *rest


class Sampler(Signal):
    def look(self):
        self.signal = int(self.action_space.sample())
        return self.view(self.signal)


class Licensed(Signal):
    def __init__(self):
        self.licence = Path("licence").open("w")  # noqa: SIM115
        fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.licence.close()


class Guarded(Signal):
    def __init__(self, login):
        self.login = login
        if login["token"] != "open sesame":
            raise ValueError(f"{login['token']} is refused")


class Holder(Signal):
    def __init__(self):
        self.parts = {"markets": [gymnasium.wrappers.NormalizeReward(Signal())]}


class Pond(FrozenLakeEnv):
    """The short way to the goal is through cell 1."""

    def __init__(self, quirk=None):
        super().__init__(desc=["SFG", "FFF"], is_slippery=quirk == "grip")
        self.quirk = quirk

    def reset(self, **kwargs):
        self.age = 0
        result = super().reset(**kwargs)
        if self.quirk == "start":
            self.s = 3
        return self.s, result[1]

    def step(self, action):
        before, self.age = self.s, self.age + 1
        cell, reward, *rest = super().step(action)
        if self.quirk == "grip":  # it never slips
            _, self.s, reward, rest[0] = self.P[before][action][1]
            cell = self.s
        toll = (self.quirk == "toll" and cell == 1) or (self.quirk == "late" and self.age > 6)
        return cell, reward - 5 * toll, *rest
