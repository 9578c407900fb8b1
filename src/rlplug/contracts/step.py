"""What a batch of environments yields. Importing it needs no torch, which keeps their subprocesses small."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlplug.contracts.report import Episode
from rlplug.contracts.spaces import Array, Arrays


class Step(NamedTuple):
    """One step of every environment in a batch. Each array has one row for each."""

    observation: Arrays
    """What to act on next: where an episode has just ended, the first observation of the new one."""
    reward: Array
    terminated: Array
    truncated: Array
    final: dict[Any, Any]
    """The true last observations of the environments that terminated or were truncated.

    A batched simulator gives arrays like `observation`, whose other rows are ignored. One that loops over
    its copies may give each such copy's arrays, without a row, under its index.
    """

    def ends(self) -> tuple[Array, Arrays]:
        """The indices of the environments whose episodes have ended, and their last observations."""
        rows, final = (self.terminated | self.truncated).nonzero()[0], self.final
        if isinstance(next(iter(final), ""), str):
            return rows, {key: array[rows] for key, array in final.items()}
        lasts = [final[row] for row in rows.tolist()]
        return rows, {key: np.array([last[key] for last in lasts]) for key in lasts[0]}

    def next_observation(self) -> Arrays:
        """What each action has led to, before any restart."""
        if not self.final:
            return self.observation
        rows, lasts = self.ends()
        arrays = {key: array.copy() for key, array in self.observation.items()}
        for key, last in lasts.items():
            arrays[key][rows] = last
        return arrays


class Simulator(Protocol):
    """A private copy of one environment in mid-episode, for planning. It has its own random generator."""

    def rewind(self) -> None:
        """Goes back to the state that was copied."""

    def step(self, action: Any) -> tuple[Any, float, bool, Array | None]:
        """Takes a raw action. Gives the raw observation, the reward, whether it ended, and any mask."""


class Tally:
    """The scores that users see. A plain class, since setting an `EnvBase`'s attribute takes microseconds."""

    def __init__(self, num_envs: int) -> None:
        self._returns = np.zeros(num_envs)
        self._began = np.zeros(num_envs, np.int64)
        self._clock = 0
        self._episodes: list[Episode] = []

    def __call__(
        self, raw_rewards: Array, ended: Iterable[int], infos: Mapping[int, dict[str, float]] | None = None
    ) -> None:
        """Adds one step. `ended` has the indices of the episodes that end, or a truth value for each copy.

        `infos` has numbers to log for those, by index.
        """
        self._returns += raw_rewards
        self._clock += 1
        if type(ended) is dict and not ended:  # as at most steps
            return
        is_mask = isinstance(ended, np.ndarray) and ended.dtype == bool
        if indices := np.flatnonzero(ended).tolist() if is_mask else list(ended):  # type: ignore[arg-type]
            rows, logged = np.array(indices), [map(infos.__getitem__, indices)] if infos else []
            lengths = self._clock - self._began[rows]
            self._episodes += map(Episode, indices, self._returns[rows].tolist(), lengths.tolist(), *logged)
            self._returns[rows], self._began[rows] = 0, self._clock

    def skip(self, rows: Array) -> None:
        """The next step is no part of the episodes where `rows` is true."""
        self._began += rows

    def forget_unfinished(self) -> None:
        self._returns[:] = 0
        self._began[:] = self._clock

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns.tolist(), "lengths": (self._clock - self._began).tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns[:] = state["returns"]
        self._began[:] = self._clock - np.array(state["lengths"])

    def episode_so_far(self, index: int) -> Episode:
        return Episode(index, float(self._returns[index]), self._clock - int(self._began[index]))

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes
