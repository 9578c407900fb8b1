"""Which agents share a policy, and what that policy is shown."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug import STATE, AgentGroup, UserError, suggest
from rlplug_gymnasium import GymnasiumSettings

INDEX, KEY = "agent_index", "env.agent_groups"


class Roster:
    def __init__(self, env: Any, settings: GymnasiumSettings) -> None:
        self.agents = list(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise UserError("should list every agent that can take part in possible_agents", "env.id")
        self.spaces = {it: (env.observation_space(it), env.action_space(it)) for it in self.agents}
        self.members = self._grouped(settings.agent_groups or {})
        self.group_of = {agent: name for name, members in self.members.items() for agent in members}
        self.fixed = {name: it.policy for name, it in (settings.agent_groups or {}).items() if it.policy}
        self.learning = [name for name in self.members if name not in self.fixed]
        if not self.learning:
            raise UserError("fixes every group's policy, which leaves nothing to learn", KEY)
        self.state_space = self._state_space(env) if settings.state else None
        self.has_own_state = self.state_space is getattr(env, "state_space", False)

    def seen_space(self, name: str) -> Any:
        members = self.members[name]
        own, added = (
            self.spaces[members[0]][0],
            {INDEX: gym.Discrete(len(members))} if len(members) > 1 else {},
        )
        added |= {} if self.state_space is None else {STATE: self.state_space}
        parts = own.spaces if isinstance(own, gym.Dict) else {"observation": own}
        return (
            gym.Dict([*parts.items(), *(it for it in added.items() if it[0] not in parts)]) if added else own
        )

    def joined(self, observations: Mapping[Any, Any]) -> Any:
        """All observations as one state, with zeros for the agents that are absent."""
        return np.concatenate(
            [
                gym.flatten(space, observations[agent])
                if agent in observations
                else np.zeros(gym.flatdim(space))
                for agent, (space, _) in self.spaces.items()
            ]
        )

    def _state_space(self, env: Any) -> Any:
        if (own := getattr(env, "state_space", None)) is not None:
            return own
        return gym.Box(-np.inf, np.inf, (sum(gym.flatdim(space) for space, _ in self.spaces.values()),))

    def _grouped(self, named: Mapping[str, AgentGroup]) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {}
        for name, group in named.items():
            for pattern in group.agents or ():
                found = [it for it in self.agents if str(it) == pattern or fnmatchcase(str(it), pattern)]
                if not found:
                    raise UserError(
                        f"no agent is named {pattern!r}. {suggest(pattern, map(str, self.agents))}",
                        KEY,
                    )
                groups[name] = list(dict.fromkeys([*groups.get(name, ()), *found]))
        taken = [agent for members in groups.values() for agent in members]
        if twice := [agent for agent in self.agents if taken.count(agent) > 1]:
            raise UserError(f"has {twice[0]!r} in two groups", KEY)
        for name, members in groups.items():
            if any(self.spaces[it] != self.spaces[members[0]] for it in members):
                raise UserError(
                    f"the agents of {name!r} have unlike spaces, which one policy cannot fit", KEY
                )
        usual = self._by_role([it for it in self.agents if it not in taken], set(groups))
        for name in named.keys() - groups.keys() - usual.keys():
            raise UserError(
                f"{name!r} needs `agents`, or the name of a usual group. {suggest(name, usual, listed=20)}",
                KEY,
            )
        return dict(sorted((groups | usual).items(), key=lambda it: self.agents.index(it[1][0])))

    def _by_role(self, agents: list[Any], taken: set[str]) -> dict[str, list[Any]]:
        """A role is an agent's name without its number."""
        groups: dict[str, list[Any]] = {}
        alike: list[tuple[Any, list[Any]]] = []
        for agent in agents:
            name = re.sub(r"\W+", "_", str(agent)).lower()
            kind = (role := re.sub(r"_?\d+$", "", name) or "agent"), self.spaces[agent]
            if (members := next((it for own, it in alike if own == kind), None)) is None:
                alike.append((kind, members := []))
                names = (role, name, f"{name}_{len(alike)}")
                groups[next(it for it in names if it not in groups and it not in taken)] = members
            members.append(agent)
        return groups


def view(space: Any, observation: Any, index: int, state: Any) -> Any:
    """An agent's observation as its group's policy takes it."""
    if not isinstance(space, gym.Dict):
        return observation
    own = observation if isinstance(observation, Mapping) else {"observation": observation}
    return {INDEX: index, **({} if state is None else {STATE: state}), **own}
