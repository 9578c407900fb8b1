import pickle

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlplug import Array, Arrays, EnvironmentSource, Spaces, Step, VectorEnv

MOVES = 0.2 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)


class NewName(EnvironmentSource):
    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        return Walkers(num_envs, self.settings.max_episode_steps)


class Walkers(VectorEnv):
    """All copies step in one array operation. Each step costs 1 until the walker reaches the middle."""

    def __init__(self, num_envs: int, limit: int) -> None:
        super().__init__(Spaces(Box(-1, 1, (2,)), Discrete(len(MOVES))), num_envs)
        self.limit = limit

    def reset_arrays(self, seed: int | None) -> Arrays:
        self.generator = np.random.default_rng(seed)
        self.places, self.ages = self._starts(self.num_envs), np.zeros(self.num_envs, int)
        return {"observation": self.places}

    def step_arrays(self, actions: Array) -> Step:
        places, ages = self.places, self.ages
        np.clip(places + MOVES[actions], -1, 1, out=places)
        ages += 1
        rewards = np.full(self.num_envs, -1.0)
        terminated, truncated = abs(places).max(1) < 0.25, ages >= self.limit
        ended = (terminated | truncated).nonzero()[0]
        final = {int(index): {"observation": places[index].copy()} for index in ended}
        self.tally(rewards, final)
        places[ended], ages[ended] = self._starts(len(ended)), 0
        return Step({"observation": places}, rewards, terminated, truncated, final)

    def save_simulators(self) -> bytes:
        """With this and `load_simulators`, a resumed run goes on in mid-episode."""
        return pickle.dumps((self.generator, self.places, self.ages))

    def load_simulators(self, saved: bytes) -> bool:
        self.generator, self.places, self.ages = pickle.loads(saved)
        return True

    def _starts(self, count: int) -> Array:
        return self.generator.uniform(-1, 1, (count, 2)).astype(np.float32)
