"""The environments that the released runs name. Their behaviour must never change."""

import gymnasium
import numpy as np
from gymnasium import spaces

WIDE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
SPACES = {
    # The keys are not in alphabetical order, which is the order that a saved agent has to keep.
    "parts": (
        spaces.Dict(
            [
                ("speed", WIDE),
                ("camera", spaces.Box(0, 255, (1, 36, 36), np.uint8)),
                ("gear", spaces.Discrete(3, start=-1)),
                ("battery", spaces.Box(0, 1, (1,))),
            ]
        ),
        spaces.Box(np.float32([0, -8]), np.float32([1, 2])),
    ),
    "half-bounded": (WIDE, spaces.Box(np.float32([5, -np.inf]), np.float32([np.inf, 0.5]))),
    "tiles": (spaces.Box(0, 3, (36, 36), np.uint8), spaces.Discrete(2)),
    "choices": (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2])),
}


class Noise(gymnasium.Env):
    """Shows random observations, and pays more for smaller actions."""

    def __init__(self, kind="half-bounded", password=None):
        self.kind = kind
        self.observation_space, self.action_space = SPACES[kind]

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        info = {"action_mask": np.array([0, 1, 1, 1, 1])} if self.kind == "choices" else {}
        return self.observation_space.sample(), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        self.time += 1
        observation, info = self.look()
        return observation, -float(np.sum(action)), self.time == 5, False, info


def normalized():
    return gymnasium.wrappers.NormalizeObservation(Noise())
