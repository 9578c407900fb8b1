"""The trained policies of all groups, as one agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlplug import Agent, Array, Arrays, Setup
from rlplug_gymnasium.agents.players import AgentPlayer
from rlplug_gymnasium.agents.roster import view
from rlplug_gymnasium.copies import MASK


def by_group(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}


def of_group(name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{name}/"): it for key, it in state.items() if key.startswith(f"{name}/")}


class GroupsAgent(Agent):
    """It takes and gives dicts by agent, and leaves out the agents of a group with a fixed policy."""

    def __init__(self, setup: Setup, groups: dict[str, Agent]) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic)
        self.groups = groups
        self._members = {name: it.agents for name, it in setup.recipe.env.settings.agent_groups.items()}
        self._begun: set[str] = set()

    def reset(self) -> None:
        self._begun.clear()

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool | None = None) -> Any:
        """`mask` has a mask for each agent, or is the environment's infos."""
        greedy, actions = self.deterministic if deterministic is None else deterministic, {}
        for agent, group, row, arrays, is_first in self._each(observation, mask, None, is_acting=True):
            actions[agent] = group.spaces.decode(group.act_where(row, arrays, is_first, greedy)[row])[0]
            self._begun.add(str(agent))
        return actions

    def value(self, observation: Any, *, mask: Any = None, state: Any = None) -> Any:
        """`state` is for a critic that reads it."""
        each = self._each(observation, mask, state, is_acting=False)
        return {
            agent: float(group.value_batch(arrays, first)[row][0])
            for agent, group, row, arrays, first in each
        }

    def act_many(self, observations: Any, **options: Any) -> Any:
        raise ValueError("Ask one of agent.groups, whose observations have an agent_index if it has several.")

    probabilities = action_values = act_many  # type: ignore[assignment]

    def watch(self, env: Any) -> None:
        self._world = env

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        world = self._world
        world.players = {
            name: AgentPlayer(it, world.roster.members[name], world.num_envs, deterministic)
            for name, it in self.groups.items()
        }
        return self.spaces.actions.first(len(first))

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        return np.full(len(first), np.nan)

    def state_dict(self) -> dict[str, Any]:
        return by_group({name: it.state_dict() for name, it in self.groups.items()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, group in self.groups.items():
            group.load_state_dict(of_group(name, state))

    def _each(self, observations: Any, masks: Any, state: Any, is_acting: bool) -> Any:
        """Each member of a group has a row of its own, and so its own memory."""
        names = {agent: name for name, members in self._members.items() for agent in members}
        if not isinstance(observations, Mapping) or not all(str(it) in names for it in observations):
            raise ValueError(f"Expected a dict with an observation for any of the agents {list(names)}.")
        for agent, observation in observations.items():
            if (group := self.groups.get(name := names[str(agent)])) is None:
                continue
            members, mask = self._members[name], (masks or {}).get(agent)
            index, spaces = (
                members.index(str(agent)),
                group.acting_spaces if is_acting else group.valuing_spaces,
            )
            mask = (
                mask.get(MASK)
                if isinstance(mask, Mapping) and (MASK in mask or not spaces.actions.is_nested)
                else mask
            )
            arrays = group.encode(view(spaces.observation_space, observation, index, state), mask, spaces)
            rows = {key: it.repeat(len(members), 0) for key, it in arrays.items()}
            yield (
                agent,
                group,
                np.arange(len(members)) == index,
                rows,
                np.full(len(members), str(agent) not in self._begun),
            )
