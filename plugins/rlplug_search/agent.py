"""An agent that searches before it acts."""

import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlplug import Agent, Array, Arrays, EnvironmentSource, Spaces, VectorEnv
from rlplug_gymnasium.forks import Fork
from rlplug_search.games.game import Game, Position


class Thought(NamedTuple):
    """What a search made of one position. Each array has an entry for each action that it tried."""

    actions: Array
    probabilities: Array
    values: Array
    """The mean return of the player to move, or NaN where there was no visit."""
    best: int
    """An index into these."""

    @classmethod
    def from_edges(cls, edges: Array, actions: Array | None = None) -> "Thought":
        """The most visited is the best and, among those, the one with the highest mean."""
        visits = edges["visits"]
        values = np.divide(edges["total"], visits, out=np.full(len(edges), np.nan), where=visits > 0)
        best = int(np.where(visits == visits.max(), values, -np.inf).argmax())
        return cls(edges["move"].copy() if actions is None else actions, visits / visits.sum(), values, best)

    @property
    def value(self) -> float:
        return float(self.values[self.best])

    def choose(self, deterministic: bool = True) -> Any:
        index = (
            self.best
            if deterministic
            else random.choices(range(len(self.actions)), list(self.probabilities))[0]
        )
        return self.actions[index] if self.actions.ndim > 1 else int(self.actions[index])


class SearchAgent(Agent):
    """In a game it searches from a `Position`. Elsewhere it needs the environment, or a model of it."""

    def __init__(self, spaces: Spaces, deterministic: bool, source: EnvironmentSource | None) -> None:
        super().__init__(spaces, deterministic)
        self.game = source if isinstance(source, Game) else None
        self.env: Any = None

    @abstractmethod
    def think(self, starts: Sequence[Any]) -> list[Thought]:
        """Searches from each position, or from what else `start` gives."""

    def watch(self, env: VectorEnv) -> None:
        self.env = env

    def act(
        self, observation: Any, *, mask: Any = None, deterministic: bool | None = None, env: Any = None
    ) -> Any:
        """`env` is the Gymnasium environment that gave the observation. The search leaves it as it is."""
        action = self._think_of(observation, mask, env).choose(
            self.deterministic if deterministic is None else deterministic
        )
        return self.spaces.decode(np.array([action]))[0]

    def value(self, observation: Any, *, mask: Any = None, env: Any = None) -> float:
        return self._think_of(observation, mask, env).value

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        masks = observations.get("action_mask")
        actions = np.zeros((len(first), *self.spaces.action.shape), self.spaces.action.dtype)
        if masks is not None:
            actions[:] = masks.argmax(-1)
        rows = [row for row in range(len(first)) if self.env is None or row not in self.env.idle]
        for row, thought in zip(rows, self._think_in(observations, rows), strict=True):
            actions[row] = thought.choose(deterministic)
        return actions

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        return np.array([thought.value for thought in self._think_in(observations, range(len(first)))])

    def probabilities_batch(self, observations: Arrays, first: Array) -> Array:
        if self.spaces.action_kind != "discrete":
            return super().probabilities_batch(observations, first)
        chances = np.zeros((len(first), self.spaces.action_counts[0]))
        starts = [
            self.start({key: it[row] for key, it in observations.items()}, None) for row in range(len(first))
        ]
        for row, thought in zip(chances, self.think(starts), strict=True):
            row[thought.actions] = thought.probabilities
        return chances

    def start(self, observation: Arrays, fork: Any) -> Any:
        """What to search from, given one row of the arrays, and a function that copies its environment."""
        if self.game:
            raise ValueError("In a game this agent needs a position, from agent.game.new(), to search from")
        if fork is None:
            raise ValueError("This agent plans in a copy of the environment. Pass that as env=")
        return fork(), observation.get("action_mask")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _think_of(self, observation: Any, mask: Any, env: Any) -> Thought:
        if isinstance(observation, Position):
            return self.think([observation])[0]
        row = {key: array[0] for key, array in self.encode(observation, mask).items()}
        return self.think([self.start(row, None if env is None else lambda: Fork(env, self.spaces.masked))])[
            0
        ]

    def _think_in(self, observations: Arrays, rows: Sequence[int]) -> list[Thought]:
        env = self.env
        if self.game and env is not None:
            return self.think([env.positions[row] for row in rows])

        def start(row: int) -> Any:
            arrays = {key: array[row] for key, array in observations.items()}
            return self.start(arrays, None if env is None else lambda: env.fork(row))

        return self.think([start(row) for row in rows])
