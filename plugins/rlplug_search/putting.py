"""A task for planning under execution noise: the best aim is near the hole, but not too near a pond."""

import pickle
import random
from copy import copy
from math import dist
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlplug import Array, Arrays, EnvironmentSource, Simulator, Spaces, Step, VectorEnv

STROKES, HOLE_RADIUS, POND_RADIUS = 3, 0.06, 0.2


class Green:
    """An action is the ball's flight. A stroke earns the distance gained, 1 more in the hole, -1 in a pond.

    A ball in a pond is played again from where it lay. The observation is the ball, the hole, two
    ponds' centres and the strokes left.
    """

    def __init__(self, noise: float, luck: random.Random) -> None:
        self.noise, self.luck = noise, luck
        self.ball, self.strokes = (0.0, 0.0), STROKES
        self.hole = self._around(self.ball, luck.uniform(0.5, 0.9))
        self.ponds = [self._around(self.hole, POND_RADIUS + HOLE_RADIUS) for _ in range(2)]

    def _around(self, centre: tuple[float, float], radius: float) -> tuple[float, float]:
        angle = self.luck.uniform(0, 2 * np.pi)
        return centre[0] + radius * float(np.cos(angle)), centre[1] + radius * float(np.sin(angle))

    def observation(self) -> Array:
        return np.array([*self.ball, *self.hole, *self.ponds[0], *self.ponds[1], self.strokes], np.float32)

    def stroke(self, action: Any) -> tuple[float, bool]:
        x, y = (
            at + self.luck.gauss(float(way), self.noise) for at, way in zip(self.ball, action, strict=True)
        )
        self.strokes -= 1
        if any(dist((x, y), pond) < POND_RADIUS for pond in self.ponds):
            return -1.0, not self.strokes
        before, self.ball = dist(self.ball, self.hole), (x, y)
        left = dist(self.ball, self.hole)
        return before - left + (left < HOLE_RADIUS), left < HOLE_RADIUS or not self.strokes


class Practice:
    def __init__(self, green: Green) -> None:
        self._original = copy(green)
        self._original.luck = random.Random(random.getrandbits(64))

    def rewind(self) -> None:
        self._green = copy(self._original)

    def step(self, action: Any) -> tuple[Any, float, bool, None]:
        reward, has_ended = self._green.stroke(action)
        return self._green.observation(), reward, has_ended, None


class Putting(EnvironmentSource):
    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        return Greens(num_envs, self.settings.noise)


class Greens(VectorEnv):
    def __init__(self, num_envs: int, noise: float) -> None:
        super().__init__(Spaces(Box(-np.inf, np.inf, (9,)), Box(-1, 1, (2,))), num_envs)
        self.noise = noise

    def reset_arrays(self, seed: int | None) -> Arrays:
        first = random.getrandbits(32) if seed is None else seed
        self.greens = [Green(self.noise, random.Random(first + index)) for index in range(self.num_envs)]
        return self._shown()

    def step_arrays(self, actions: Array) -> Step:
        strokes = zip(self.greens, self.spaces.decode(actions), strict=True)
        rewards, ended = map(np.array, zip(*(green.stroke(action) for green, action in strokes), strict=True))
        final = {}
        for index in ended.nonzero()[0].tolist():
            final[index] = {"observation": self.greens[index].observation()}
            self.greens[index] = Green(self.noise, self.greens[index].luck)
        self.tally(rewards, final)
        return Step(self._shown(), rewards, ended, np.zeros_like(ended), final)

    def fork(self, index: int) -> Simulator:
        return Practice(self.greens[index])

    def save_simulators(self) -> bytes:
        return pickle.dumps(self.greens)

    def load_simulators(self, saved: bytes) -> bool:
        self.greens = pickle.loads(saved)
        return True

    def _shown(self) -> Arrays:
        return {"observation": np.array([green.observation() for green in self.greens])}
