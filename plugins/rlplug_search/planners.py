"""Rollouts (Tesauro and Galperin, 1996) and UCT (Kocsis and Szepesvári, 2006), on the one tree."""

import random
from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlplug import Agent, Array, Arrays, EnvironmentSource, Learner, Setup, Spaces, UserError, load
from rlplug.kit import generator
from rlplug_search.acting import ActingLearner, Planner
from rlplug_search.agent import SearchAgent, Thought
from rlplug_search.drivers import Playouts
from rlplug_search.settings import DEFAULT_HORIZON, RolloutSettings, UctSettings
from rlplug_search.tables import TableWorld
from rlplug_search.tree import Forest, clear
from rlplug_search.worlds import SimulatedWorld, World

MOST_ROLLOUTS = 10_000_000


class PlayoutAgent(SearchAgent):
    """The rollout method is UCT with a tree of one level, whose edges take turns."""

    def __init__(
        self,
        settings: UctSettings | RolloutSettings,
        spaces: Spaces,
        deterministic: bool,
        source: EnvironmentSource,
    ) -> None:
        super().__init__(spaces, deterministic, source)
        self.settings, self.base = settings, _load_base(settings.base_policy, spaces)
        self.world = world = self._make_world(source)
        self.needs_mask &= not isinstance(world, TableWorld) or settings.model == "counts"
        horizon = settings.horizon or (self.game.max_moves if self.game else DEFAULT_HORIZON)
        if isinstance(settings, UctSettings):
            most, exploration, depth = settings.simulations, settings.exploration, horizon
        elif (most := settings.rollouts * world.width) <= MOST_ROLLOUTS:
            exploration, depth = inf, 1
        else:
            raise UserError(f"makes {most:,} for each step, over {MOST_ROLLOUTS:,}", "algorithm.rollouts")
        self._how = Playouts(float(exploration), not world.is_game, float(settings.gamma), depth, horizon)
        self._forest, self._roots = Forest.make(1, most + 1, world.width), world.make_roots(1)
        self._moves = np.zeros(world.width + 1, np.int64)

    def think(self, starts: Sequence[Any]) -> list[Thought]:
        return [self._think(start) for start in starts]

    def start(self, observation: Arrays, fork: Any) -> Any:
        if not isinstance(self.world, TableWorld):
            return super().start(observation, fork)
        state = self.state_number(observation["observation"])
        if not 0 <= state < len(self.world.work.allowed):
            raise ValueError(f"There is no state {state}")
        if self.settings.model == "counts":
            self.world.see(state, observation.get("action_mask"))
        elif not self.world.work.allowed[state].any():
            raise ValueError(f"State {state} is terminal")
        return state

    def state_number(self, vector: Array) -> int:
        """A large table shows the number itself, where a small one shows a one-hot vector."""
        return int(vector.argmax() if isinstance(self.spaces.observation_space, Discrete) else vector[0])

    def state_dict(self) -> dict[str, Any]:
        return self.world.state_dict() if self.settings.model == "counts" else {}  # type: ignore[attr-defined]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.settings.model == "counts":
            self.world.load_state_dict(state)  # type: ignore[attr-defined]

    def _think(self, start: Any) -> Thought:
        world, forest, settings = self.world, self._forest, self.settings
        self._roots[0] = world.root(start)
        clear(*forest.tree(0))
        rng = generator(random.getrandbits(64))
        if isinstance(world, TableWorld):
            world.work.rng[:] = generator(random.getrandbits(64))
        if isinstance(settings, UctSettings):
            count = settings.simulations
        else:
            world.rules.load(world.work, self._roots, 0)
            count = settings.rollouts * world.rules.moves(world.work, self._moves)
        world.drivers.simulate(forest, self._roots, world.work, self._moves, rng, count, self._how)
        edges = forest.root_edges(0)
        thought = Thought.from_edges(edges, np.array([world.action(move) for move in edges["move"].tolist()]))
        if isinstance(settings, UctSettings):
            return thought
        is_best = np.isclose(thought.values, thought.value, 1e-9, 0)
        return thought._replace(probabilities=is_best / is_best.sum())

    def _make_world(self, source: EnvironmentSource) -> World:
        spaces, space = self.spaces, self.spaces.observation_space
        if self.settings.model == "counts":
            if not isinstance(space, Discrete) or spaces.action_kind != "discrete":
                raise UserError(
                    f"counts need Discrete observations and actions, not {spaces}", "algorithm.model"
                )
            return TableWorld(spaces, int(space.n), self.base, None)
        if self.game:
            return self.game.world(self.base)
        if (table := source.model()) is not None:
            return TableWorld(spaces, table.states, self.base, table)
        return SimulatedWorld(spaces, self.settings.action_levels, self.base)


def _load_base(name: str, spaces: Spaces) -> Agent | None:
    if name.lower() == "random":
        return None
    try:
        base = load(Path(name).expanduser())
    except UserError as error:
        raise UserError(f'should be "random" or a run folder. {error}', "algorithm.base_policy") from error
    if differences := spaces.differences(base.spaces):
        raise UserError(
            f"was trained for another environment: {'; '.join(differences)}", "algorithm.base_policy"
        )
    if isinstance(base, SearchAgent) and not base.state_dict():
        raise UserError("only plans, and has learned no policy", "algorithm.base_policy")
    return base


class CountingLearner(ActingLearner):
    """Learns the model that its agent plans in, and is drawn to the actions that it knows little of."""

    agent: PlayoutAgent

    def act(self) -> None:
        world, settings, seen = self.agent.world, self.setup.settings, self.observation
        assert isinstance(world, TableWorld)
        world.work.unknown[:] = settings.known_visits, settings.unknown_return
        states = [self.agent.state_number(row) for row in seen["observation"]]
        actions = self.agent.act_batch(seen, np.ones(len(states), bool), True)
        step = self.step(actions)
        for row, state in enumerate(states):
            after = {key: array[row] for key, array in step.next_observation().items()}
            next_state = self.agent.state_number(after["observation"])
            world.see(next_state, None if step.terminated[row] else after.get("action_mask"))
            world.count(state, actions[row], next_state, step.reward[row], step.terminated[row])
        self.log("known_pairs", int((world.work.totals >= settings.known_visits).sum()))


class Uct(Planner):
    """A step is one simulation."""

    @classmethod
    def make_agent(cls, setup: Setup) -> SearchAgent:
        assert setup.environment is not None
        deterministic = setup.recipe.evaluation.deterministic
        return PlayoutAgent(setup.settings, setup.spaces, deterministic, setup.environment)

    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        kind = CountingLearner if setup.settings.model == "counts" else ActingLearner
        return kind(setup, cls.make_agent(setup), getattr(setup.settings, "simulations", 1))


class Rollout(Uct):
    """A step is one action in the real environment."""

    longest_log_period = 10_000
