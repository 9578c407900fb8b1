"""A run of a method that only plans: it plays episodes, and reports how they went."""

from contextlib import closing
from typing import Any

import numpy as np
import torch

from rlplug import Algorithm, Array, Learner, Report, Setup, Step
from rlplug_search.agent import SearchAgent


class Planner(Algorithm):
    plans = True
    longest_log_period = 1_000_000

    @classmethod
    def check_resources(cls, setup: Setup) -> None:
        """Tries whether the environment can be copied."""
        agent: Any = cls.make_agent(setup)
        assert setup.environment is not None
        if not agent.game:
            with closing(setup.environment.make(1, cores=1, training=True)) as env:
                agent.start({key: rows[0] for key, rows in env.restart(0).items()}, lambda: env.fork(0))


class ActingLearner(Learner):
    def __init__(self, setup: Setup, agent: SearchAgent, steps_per_action: int) -> None:
        self.setup, self.agent, self.env = setup, agent, setup.make_env()
        self._unit, self._actions, self._report = steps_per_action * self.env.num_envs, 0, Report()
        agent.watch(self.env)
        self.restart_episodes()

    def advance(self, now: int, steps: int) -> int:
        team, taken = self.setup.team, 0
        while taken < steps and team.all_agree(not team.is_stopping()):
            self.act()
            taken += self._unit
        return taken

    def act(self) -> None:
        self.step(self.agent.act_batch(self.observation, np.ones(self.env.num_envs, bool), True))

    def step(self, actions: Array) -> Step:
        step = self.env.step_arrays(actions)
        self.observation, self._actions = step.observation, self._actions + len(actions)
        self._report.counts["actions"] += len(actions)
        return step

    def log(self, name: str, value: float) -> None:
        self._report.log(name, value)

    def report(self) -> Report:
        report, self._report = self._report, Report()
        report.episodes = self.env.take_episodes()
        return report

    def restart_episodes(self) -> None:
        self.observation = self.env.restart(self.setup.seed(f"episodes after {self._actions}"))

    def agent_state(self) -> dict[str, Any]:
        return self.agent.state_dict()

    def load_agent_state(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent_state(),
            "actions": self._actions,
            "observation": {key: torch.tensor(array) for key, array in self.observation.items()},
            **self.env.save_episodes(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.load_agent_state(state["agent"])
        self._actions = state["actions"]
        if not self.env.load_episodes(state):
            self.restart_episodes()
            return ["The episodes under way start anew."]
        self.observation = {key: tensor.numpy() for key, tensor in state["observation"].items()}
        return []

    def close(self) -> None:
        self.env.close()
