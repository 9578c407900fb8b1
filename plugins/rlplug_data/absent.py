"""The environment of a run that has none. It has the data's spaces, and is never scored."""

from copy import copy

import numpy as np

from rlplug import Array, Arrays, EnvironmentSource, Spaces, Step, VectorEnv


class AbsentSource(EnvironmentSource):
    def follow_spaces(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        return Absent(copy(self._spaces), num_envs)


class Absent(VectorEnv):
    gives_parts = True

    def reset_arrays(self, seed: int | None) -> Arrays:
        return {key: np.zeros((self.num_envs, *it.shape), it.dtype) for key, it in self.spaces.fields.items()}

    def step_arrays(self, actions: Array) -> Step:
        no = np.zeros(self.num_envs, bool)
        return Step(self.reset_arrays(None), np.zeros(self.num_envs), no, no, {})
