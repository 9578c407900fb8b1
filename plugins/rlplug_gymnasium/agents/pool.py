"""The past selves that a group plays against."""

import random
from copy import deepcopy
from typing import Any

from rlplug import Agent, Learner
from rlplug_gymnasium.agents.players import AgentPlayer

PLAYERS, SIZE = 4, 32
STEPS_PER_DRAW, DRAWS_PER_SELF = 2000, 5


class Pool:
    """A few players share the copies. They are the latest self, the first, and others that are drawn anew."""

    def __init__(self, agents: list[Agent], members: list[Any], copies: int) -> None:
        self.players = [AgentPlayer(it, members, copies, deterministic=False) for it in agents]
        self._selves: list[Any] = []
        self._playing: list[Any] = []
        self._draws = self._added = 0

    def follow(self, learner: Learner, own_steps: int) -> None:
        if self._draws > own_steps // STEPS_PER_DRAW:
            return
        latest = deepcopy(learner.agent_state())
        if self._draws // DRAWS_PER_SELF >= self._added:
            self._added = self._draws // DRAWS_PER_SELF + 1
            if len(self._selves) == SIZE:  # the first stays, since it reaches the oddest positions
                del self._selves[random.randrange(1, SIZE)]
            self._selves.append(latest)
        self._draws = own_steps // STEPS_PER_DRAW + 1
        self._seat([latest, self._selves[0], *random.choices(self._selves, k=PLAYERS - 2)])

    def state_dict(self) -> dict[str, Any]:
        return {"selves": self._selves, "playing": self._playing, "counts": (self._draws, self._added)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._selves, (self._draws, self._added) = list(state["selves"]), state["counts"]
        self._seat(state["playing"])

    def _seat(self, states: list[Any]) -> None:
        self._playing = states
        for player, state in zip(self.players, states, strict=False):
            player.agent.load_state_dict(state)
