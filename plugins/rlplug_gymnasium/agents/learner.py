"""Steps the world, and lets each group's learner learn from a segment when one is due."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from rlplug import Agent, Algorithm, GradientLearner, Learner, Model, Report, Setup, UserError
from rlplug_gymnasium.agents.agent import GroupsAgent, by_group, of_group
from rlplug_gymnasium.agents.play import Arrival
from rlplug_gymnasium.agents.players import Player
from rlplug_gymnasium.agents.pool import PLAYERS, Pool
from rlplug_gymnasium.agents.scores import group_returns, without_scores
from rlplug_gymnasium.agents.seats import RowSource, Seats


def group_setups(setup: Setup) -> dict[str, Setup]:
    """The tables that the job has resolved hold for every group."""
    whole, setups = setup.recipe, {}
    for name, own in whole.groups.items():
        recipe = replace(own, run=whole.run, trainer=whole.trainer, evaluation=whole.evaluation)
        spaces = setup.spaces.groups[name]
        setups[name] = Setup(recipe, spaces, setup.environment and RowSource(spaces), setup.team)
    return setups


class Groups(Algorithm):
    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        return GroupsLearner(setup)

    @classmethod
    def make_agent(cls, setup: Setup) -> Agent:
        return GroupsAgent(
            setup, {name: _kind(it).make_agent(it) for name, it in group_setups(setup).items()}
        )

    @classmethod
    def check_resources(cls, setup: Setup) -> int:
        if setup.recipe.runner.load().asynchronous:
            raise UserError(
                'should be "sync" for several agents. For more cores, set trainer.devices.', "runner.name"
            )
        return sum(_kind(it).check_resources(it) or 0 for it in group_setups(setup).values())

    @classmethod
    def weight_uses(cls, setup: Setup) -> int:
        return max(_kind(it).weight_uses(it) for it in group_setups(setup).values())

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        setups = group_setups(setup).values()
        return max(_kind(it).planned_updates(it) for it in setups) // len(setups)


def _kind(setup: Setup) -> Any:
    return setup.recipe.algorithm.load()


class GroupsLearner(Learner):
    """A step is a place in a group's segment: one action of one agent that learns."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.steps = setup, 0
        self.learners: dict[str, GradientLearner] = {}
        self._seats: dict[str, Seats] = {}
        self._pools: dict[str, Pool] = {}
        with ExitStack() as opened:
            self.world: Any = opened.enter_context(closing(setup.make_env()))
            copies, members = self.world.num_envs, self.world.roster.members
            for name, own in group_setups(setup).items():
                self.learners[name] = learner = opened.enter_context(closing(_kind(own).make_learner(own)))
                seats = [
                    (at, it) for at in range(copies) for it in members[name] if self.world.is_own(at, it)
                ]
                is_replayed = own.recipe.buffer is not None and learner.algorithm.replays == "transitions"
                self._seats[name] = Seats(learner.collector_task(), members[name], seats, is_replayed)
                learner.collector = self._seats[name]
                if self.world.sides:
                    self._pools[name] = Pool(
                        [_kind(own).make_agent(own) for _ in range(PLAYERS)], members[name], copies
                    )
            self._opened = opened.pop_all()
        self._has_begun = self._is_stalled = False

    def advance(self, now: int, steps: int) -> int:
        team, taken = self.setup.team, 0
        if not self._has_begun:
            self.restart_episodes()
        while taken < steps:
            for learner in self.learners.values():  # they act before they advance
                learner.move_schedules(now + taken * team.size)
            for name, pool in self._pools.items():
                pool.follow(self.learners[name], self.learners[name].own_steps)
            if not team.all_agree(self._play(team.is_stopping)):
                break
            self._is_stalled = not (due := self._due())
            for name in due:
                taken += self.learners[name].advance(now + taken * team.size, 1)
        self.steps = now + taken * team.size
        return taken

    def _play(self, is_stopping: Callable[[], bool]) -> bool:
        """Until some group's segment is due. If ranks could agree on none, it takes another step first."""
        must_step = self._is_stalled
        while must_step or not any(it.is_due for it in self._seats.values()):
            if is_stopping():
                return False
            self._hand_over(self.world.advance(self._player_of))
            must_step = False
        return True

    def _due(self) -> list[str]:
        """Ranks have to make the same updates, so a segment that is due on one is taken on all."""
        flags = [[it.is_due, not it.has_steps] for it in self._seats.values()]
        if average := self.setup.team.average:
            average(shares := torch.tensor(flags, dtype=torch.float32, device=self.setup.team.device))
            flags = shares.tolist()
        return [
            name
            for name, (is_due, is_empty) in zip(self._seats, flags, strict=True)
            if is_due and not is_empty
        ]

    def _player_of(self, arrival: Arrival, name: str) -> Player:
        if (arrival.copy, arrival.agent) in self._seats[name].rows:
            return self._seats[name]
        return self._pools[name].players[arrival.copy // len(self.world.sides) % PLAYERS]

    def _hand_over(self, arrivals: list[Arrival]) -> None:
        for seats in self._seats.values():
            if own := [it for it in arrivals if it[:2] in seats.rows and not (it.is_first and it.has_ended)]:
                seats.receive(own)

    def restart_episodes(self) -> None:
        self._has_begun = True
        for seats in self._seats.values():
            seats.forget()
        self._hand_over(self.world.begin(self.setup.seed(f"episodes after {self.steps}")))

    def change_environments(self, values: Mapping[str, Any]) -> None:
        self.world.change(values)

    def report(self) -> Report:
        episodes = self.world.take_episodes()
        report = Report(episodes=without_scores(episodes))
        for name, returns in group_returns(episodes).items():
            report.log(f"episode_return_of_{name}", sum(returns), len(returns))
        for name, learner in self.learners.items():
            own = learner.report()
            report.updates += own.updates
            for key, (total, count) in own.metrics.items():
                report.log(f"{key}_of_{name}" if len(self.learners) > 1 else key, total, count)
        return report

    def agent_state(self) -> dict[str, Any]:
        return by_group({name: it.agent_state() for name, it in self.learners.items()})

    def load_agent_state(self, state: dict[str, Any]) -> None:
        for name, learner in self.learners.items():
            learner.load_agent_state(of_group(name, state))

    def state_dict(self) -> dict[str, Any]:
        return {
            "learners": {name: it.state_dict() for name, it in self.learners.items()},
            "pools": {name: it.state_dict() for name, it in self._pools.items()},
            "world": self.world.save_episodes() if self._has_begun else None,
            "steps": self.steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        notes = [
            it for name, own in self.learners.items() for it in own.load_state_dict(state["learners"][name])
        ]
        self._load_pools(state)
        self._has_begun = state["world"] is not None and self.world.load_episodes(state["world"])
        if state["world"] is not None and not self._has_begun:
            notes.append(
                "The episodes under way start anew, since they do not follow from their seeds and actions."
            )
        return notes

    def adopt(self, state: dict[str, Any], now: int) -> None:
        for name, learner in self.learners.items():
            learner.adopt(state["learners"][name], now)
        self._load_pools(state)

    def _load_pools(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name, pool in self._pools.items():
            pool.load_state_dict(state["pools"][name])

    def model_for_callbacks(self) -> Model | None:
        return next(iter(self.learners.values())).model_for_callbacks() if len(self.learners) == 1 else None

    def close(self) -> None:
        self._opened.close()
