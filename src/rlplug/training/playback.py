"""Whole episodes, as the environment gave them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from rlplug.contracts.agent import Agent
from rlplug.contracts.environment import EnvironmentSource, VectorEnv, make_bound
from rlplug.contracts.spaces import Spaces
from rlplug.system.machine import usable_cores
from rlplug.system.randomness import seed_globally
from rlplug.training.baselines import raw_observations


class Played(NamedTuple):
    """An episode. It has one observation, and any mask, more than it has actions."""

    spaces: Spaces
    seed: int
    observations: list[Any]
    masks: list[Any]
    actions: list[Any]
    rewards: list[float]
    terminated: bool


class Manner(NamedTuple):
    seed: int
    deterministic: bool
    epsilon: float
    max_steps: int


def play_episodes(
    source: EnvironmentSource,
    spaces: Spaces | None,
    make_agent: Callable[[Spaces], Agent],
    count: int,
    manner: Manner,
) -> Iterator[Played]:
    def make() -> VectorEnv:
        return source.make(1, cores=usable_cores(), training=False)

    seed_globally(manner.seed)
    with closing(make_bound(make, spaces, is_first_copy=True) if spaces else make()) as env:
        (agent := make_agent(env.spaces)).watch(env)
        for index in range(count):
            yield _episode(env, agent, manner._replace(seed=manner.seed + index * env.num_envs))


def _episode(env: VectorEnv, agent: Agent, manner: Manner) -> Played:
    spaces, arrays = env.spaces, env.restart(manner.seed, for_one_episode=True)
    played, first = Played(spaces, manner.seed, [], [], [], [], False), np.ones(env.num_envs, bool)

    def show() -> None:
        played.observations.append(raw_observations(env, arrays)[0])
        played.masks.extend(arrays["action_mask"][:1].copy() if spaces.masked else ())

    show()
    while len(played.actions) < manner.max_steps:
        actions = agent.act_batch(arrays, first, manner.deterministic)
        if np.random.random() < manner.epsilon:
            actions = spaces.actions.draw(env.num_envs, arrays.get("action_mask"))
        step = env.step_arrays(actions)
        played.actions.append(spaces.decode(actions)[0])
        played.rewards.append(float(step.reward[0]))
        first = step.terminated | step.truncated
        arrays = step.next_observation() if first[0] else step.observation
        show()
        if first[0]:
            return played._replace(terminated=bool(step.terminated[0]))
    return played
