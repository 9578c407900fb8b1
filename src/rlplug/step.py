"""What a batch of environments yields. Importing it needs no torch, which keeps their subprocesses small."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlplug.learner import Episode
from rlplug.spaces import Array, Arrays


class Step(NamedTuple):
    """One step of every environment in a batch. Each array has one row for each."""

    observation: Arrays
    """What to act on next: where an episode has just ended, the first observation of the new one."""
    reward: Array
    terminated: Array
    truncated: Array
    final: dict[int, Arrays]
    """The true last observation of each environment that terminated or was truncated, by its index."""


class Simulator(Protocol):
    """A private copy of one environment in mid-episode, for planning. Its luck is not the original's."""

    def rewind(self) -> None:
        """Goes back to the state that was copied."""

    def step(self, action: Any) -> tuple[Any, float, bool, Array | None]:
        """Takes a raw action. Gives the raw observation, the reward, whether it ended, and any mask."""


class Tally:
    """The scores that users see. A plain class, since setting an `EnvBase`'s attribute takes microseconds."""

    def __init__(self, num_envs: int) -> None:
        self._returns = np.zeros(num_envs)
        self._began = [0] * num_envs
        self._clock = 0
        self._episodes: list[Episode] = []

    def __call__(
        self, raw_rewards: Array, ended: Iterable[int], infos: Mapping[int, dict[str, float]] | None = None
    ) -> None:
        """Adds one step, and closes the episodes that `ended` lists. `infos` has numbers to log for them."""
        self._returns += raw_rewards
        self._clock += 1
        for index in ended:
            self._episodes.append(self.episode_so_far(index)._replace(info=infos[index] if infos else {}))
            self._returns[index] = 0
            self._began[index] = self._clock

    def forget_unfinished(self) -> None:
        self._returns[:] = 0
        self._began = [self._clock] * len(self._began)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns.tolist(), "lengths": [self._clock - began for began in self._began]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns[:] = state["returns"]
        self._began = [self._clock - length for length in state["lengths"]]

    def episode_so_far(self, index: int) -> Episode:
        return Episode(index, float(self._returns[index]), self._clock - self._began[index])

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes
