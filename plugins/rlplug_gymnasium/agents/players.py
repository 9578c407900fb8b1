"""What chooses the actions of agents that are not being trained at the moment."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlplug import Agent, Array, Arrays, Spaces, TrainingError, UserError, import_named, load
from rlplug_gymnasium.agents.play import Arrival
from rlplug_gymnasium.agents.roster import Roster, view
from rlplug_gymnasium.copies import MASK, encode_mask

Player = Callable[[Sequence[Arrival]], list[Any]]


def encode(spaces: Spaces, members: Sequence[Any], arrivals: Sequence[Arrival]) -> Arrays:
    space = spaces.observation_space
    views = [view(space, it.observation, members.index(it.agent), it.state) for it in arrivals]
    try:
        arrays = spaces.encode(views)
    except (ValueError, TypeError, LookupError):
        for arrival, seen in zip(arrivals, views, strict=True):
            try:
                spaces.check(seen)
            except ValueError as error:
                raise TrainingError(f"For the agent {arrival.agent!r}, {error}") from None
        raise
    if spaces.masked:
        arrays[MASK] = _masks(spaces, arrivals)
    return arrays


def _masks(spaces: Spaces, arrivals: Sequence[Arrival]) -> Array:
    if spaces.action_kind == "discrete":  # all at once, unless one is wrong
        anything = np.ones(spaces.action_counts, bool)
        masks = [
            anything if it.mask is None or (it.has_ended and not np.any(it.mask)) else it.mask
            for it in arrivals
        ]
        with suppress(ValueError):
            return spaces.actions.encode_masks(np.array(masks))
    return np.array(
        [encode_mask(spaces, f"The agent {it.agent!r}", it.mask, it.has_ended) for it in arrivals]
    )


class AgentPlayer:
    """Each agent of each copy has a row of its own, and so its own memory."""

    def __init__(self, agent: Agent, members: Sequence[Any], copies: int, deterministic: bool) -> None:
        self.agent, self.members, self.deterministic = agent, members, deterministic
        self._rows = copies * len(members)

    def __call__(self, arrivals: Sequence[Arrival]) -> list[Any]:
        spaces, members = self.agent.acting_spaces, self.members
        rows = [it.copy * len(members) + members.index(it.agent) for it in arrivals]
        sources, is_acting, is_first = np.zeros(self._rows, int), *np.zeros((2, self._rows), bool)
        sources[rows], is_acting[rows], is_first[rows] = (
            range(len(rows)),
            True,
            [it.is_first for it in arrivals],
        )
        arrays = {key: it[sources] for key, it in encode(spaces, members, arrivals).items()}
        return spaces.decode(self.agent.act_where(is_acting, arrays, is_first, self.deterministic)[rows])


def random_player(roster: Roster, name: str) -> Player:
    space = roster.spaces[roster.members[name][0]][1]
    layout = Spaces(space, space).actions

    def choose(arrivals: Sequence[Arrival]) -> list[Any]:
        masks = [None if it.mask is None else layout.encode_mask(it.mask)[None] for it in arrivals]
        return layout.decode(np.concatenate([layout.draw(1, it) for it in masks]))

    return choose


def make_player(policy: str, roster: Roster, name: str, copies: int, key: str) -> Player:
    """From "random", the folder of a run, or a "module:function" that takes an observation."""
    members, folder = roster.members[name], Path(policy).expanduser()
    if policy.lower() == "random":
        return random_player(roster, name)
    if folder.is_dir():
        return AgentPlayer(
            agent := _fitting(load(folder), roster, name, key), members, copies, agent.deterministic
        )
    try:
        function = import_named(policy)
        offered = {"mask", "agent"} & inspect.signature(function).parameters.keys()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f'{policy!r} is no run folder, and not "random" or a "my_module:function": {error}', key
        ) from error
    return lambda arrivals: [
        function(it.observation, **{own: getattr(it, own) for own in offered}) for it in arrivals
    ]


def _fitting(agent: Agent, roster: Roster, name: str, key: str) -> Agent:
    """The run's group of that name, or else its only one."""
    groups = agent.groups or {name: agent}
    own = groups.get(name, next(iter(groups.values())) if len(groups) == 1 else None)
    observations, actions = roster.spaces[roster.members[name][0]]
    observations.seed(0)
    try:
        if own is None or own.spaces.action_space != actions:
            raise ValueError(f"it has no group with the actions {actions}")
        last = len(roster.members[name]) - 1
        own.acting_spaces.check(view(own.spaces.observation_space, observations.sample(), last, None))
    except ValueError as error:
        raise UserError(f"that run cannot play {name!r}: {error}", key) from None
    return own
