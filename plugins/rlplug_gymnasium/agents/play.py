"""One PettingZoo environment, parallel or turn-based, as a stream of what happens to each agent."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from rlplug import TrainingError
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.agents.roster import Roster
from rlplug_gymnasium.contract import broken
from rlplug_gymnasium.copies import MASK

LONGEST_HISTORY = 20_000


class Arrival(NamedTuple):
    """An agent has to act, or its episode has ended. The reward is all that it earned since it last acted."""

    copy: int
    agent: Any
    observation: Any
    mask: Any
    state: Any
    reward: float
    terminated: bool
    truncated: bool
    is_first: bool

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated


class Play:
    def __init__(self, env: Any, index: int, roster: Roster, settings: GymnasiumSettings) -> None:
        self.env, self.index, self._roster, self._settings = env, index, roster, settings
        self._takes_turns = hasattr(env, "agent_iter")

    def reset(self, seed: int) -> list[Arrival]:
        self.seed, self.length = seed, 0
        self.history: list[Any] = []
        """The episode's actions, from which it can be played again."""
        self.returns: dict[Any, float] = {}
        self.infos: dict[Any, Any] = {}
        self._playing: dict[Any, Any] = {}
        """The last observation of each agent that is in the episode."""
        result = self.env.reset(seed=seed)
        if not self._takes_turns and not (isinstance(result, tuple) and len(result) == 2):
            raise broken(self._settings.id, "reset should return (observations, infos), each by agent.")
        arrivals = (
            self._next_turn() if self._takes_turns else self._all_at_once(result[0], {}, {}, {}, result[1])
        )
        if not self.waiting:
            raise TrainingError(f"{self._settings.id} has no agent to act after a reset.")
        return arrivals

    def step(self, actions: dict[Any, Any]) -> list[Arrival]:
        """The episode is over once no agent is `waiting`."""
        self.length += 1
        if self.length <= LONGEST_HISTORY:
            self.history.append(actions)
        if self._takes_turns:
            self.env.step(*actions.values())
            return self._next_turn()
        return self._all_at_once(*self.env.step(dict(actions)))

    def _all_at_once(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> list[Arrival]:
        present, state, arrivals = self.env.agents, self._state(observations), []
        for agent in dict.fromkeys([*self._playing, *present]):
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or (agent not in present and not truncated)
            seen = observations[agent] if agent in observations else self._playing.get(agent)
            ends = terminated, truncated or self._is_late
            if agent in self._playing or not any(ends):
                arrivals.append(
                    self._arrive(agent, seen, state, rewards.get(agent, 0), *ends, infos.get(agent))
                )
        self.waiting = [it for it in arrivals if not it.has_ended]
        return arrivals

    def _next_turn(self) -> list[Arrival]:
        env, arrivals, self.waiting = self.env, [], []
        state = self._state(None) if env.agents else None
        while env.agents and not self.waiting:
            agent, (seen, reward, terminated, truncated, info) = env.agent_selection, env.last()
            if self._is_late and not (terminated or truncated):
                break
            arrivals.append(self._arrive(agent, seen, state, reward, bool(terminated), bool(truncated), info))
            if terminated or truncated:
                env.step(None)
            else:
                self.waiting = arrivals[-1:]
        for agent, seen in list(self._playing.items()):
            if agent not in env.agents:  # it has left with no last turn
                arrivals.append(self._arrive(agent, seen, state, 0, True, False, None))
            elif self._is_late:
                earned, ends = env._cumulative_rewards[agent], (bool(env.terminations[agent]), True)
                arrivals.append(
                    self._arrive(agent, env.observe(agent), state, earned, *ends, env.infos[agent])
                )
        return arrivals

    @property
    def _is_late(self) -> bool:
        return self.length == self._settings.max_episode_steps

    def _state(self, observations: Any) -> Any:
        roster, env = self._roster, self.env
        if roster.state_space is None:
            return None
        if roster.has_own_state:
            return deepcopy(env.state())
        return roster.joined(
            {it: env.observe(it) for it in env.agents} if observations is None else observations
        )

    def _arrive(
        self, agent: Any, seen: Any, state: Any, reward: Any, terminated: bool, truncated: bool, info: Any
    ) -> Arrival:
        if agent not in self._roster.group_of:
            raise TrainingError(f"{self._settings.id} has an agent {agent!r} that is not in possible_agents.")
        is_first, info = agent not in self._playing, info or {}
        self.returns[agent], self.infos[agent] = self.returns.get(agent, 0.0) + float(reward), info
        seen = self._playing.get(agent) if seen is None else seen
        if terminated or truncated:
            self._playing.pop(agent, None)
            seen = deepcopy(seen)  # a reset may write into it
        else:
            self._playing[agent] = seen
        mask = seen[MASK] if isinstance(seen, Mapping) and MASK in seen else info.get(MASK)
        mask = mask if self._settings.action_masks else None
        return Arrival(self.index, agent, seen, mask, state, float(reward), terminated, truncated, is_first)
