"""Copies of an environment with several agents, and their scores."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from itertools import count
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug import Array, Arrays, Spaces, Step, UserError, VectorEnv
from rlplug_gymnasium.agents.play import LONGEST_HISTORY, Arrival, Play
from rlplug_gymnasium.agents.players import Player, make_player, random_player
from rlplug_gymnasium.agents.roster import Roster
from rlplug_gymnasium.changes import set_values
from rlplug_gymnasium.copies import logged_values
from rlplug_gymnasium.film import first_image
from rlplug_gymnasium.maker import Maker

SURVEYED_EPISODES, SURVEYED_STEPS = 10, 2000


class World(VectorEnv):
    """An episode's score is the mean return of the agents that learn: under self-play, those on one side.

    As a `VectorEnv` it has no arrays. Unless an agent hands it `players` for a step, it plays at random.
    """

    gives_parts = True

    def __init__(
        self, first: Any, maker: Maker, copies: int, known: Spaces | None, is_training: bool
    ) -> None:
        settings = maker.settings
        with ExitStack() as opened:
            opened.callback(first.close)
            roster, envs = Roster(first, settings), [first]
            while len(envs) < copies:
                envs.append(maker())
                opened.callback(envs[-1].close)
            plays = [Play(env, index, roster, settings) for index, env in enumerate(envs)]
            masked, is_zero_sum = _survey(plays[0], roster) if known is None else (set(), False)
            masked |= {name for name, it in known.groups.items() if it.masked} if known else set()
            groups = {
                name: Spaces(
                    roster.seen_space(name), roster.spaces[roster.members[name][0]][1], masked=name in masked
                )
                for name in roster.learning
            }
            super().__init__(spaces := copy(next(iter(groups.values()))), copies)
            spaces.groups, self.roster, self.plays, self.settings = groups, roster, plays, settings
            self_play = is_zero_sum and not roster.fixed if settings.self_play is None else settings.self_play
            members = {name: {"agents": list(map(str, it))} for name, it in roster.members.items()}
            self.settled = {"agent_groups": members, "self_play": self_play}
            learning = [roster.members[name] for name in roster.learning]
            self.sides: list[list[Any]] = settings.sides(learning) if self_play else []
            self.suggested = {"num_envs": max(16, 4 * len(self.sides))} if self_play else {}
            if len(self.sides) == 1:
                raise UserError("needs two agents that learn, to play each other", "env.self_play")
            if settings.opponent and not self_play:
                raise UserError("is for self-play. Otherwise give a group a `policy`.", "env.opponent")
            self._fixed = {
                name: make_player(it, roster, name, copies, "env.agent_groups")
                for name, it in roster.fixed.items()
            }
            self._random = {name: random_player(roster, name) for name in roster.learning}
            self._opponents = [
                {name: make_player(it, roster, name, copies, "env.opponent") for name in roster.learning}
                for it in (settings.opponents if self_play and not is_training else ())
            ]
            self._opened = opened.pop_all()
        self.players: Mapping[str, Player] | None = None
        self.on_frame: Callable[[Array, float], None] | None = None
        self._numbers, self._scores = np.arange(copies), np.zeros(copies)
        """Each copy's number, from which its side and its opponent follow, and its episode's score so far."""

    def is_own(self, copy: int, agent: Any) -> bool:
        """Whether the agent that is trained or evaluated plays it."""
        if self.sides:
            return agent in self.sides[self._numbers[copy] % len(self.sides)]
        return self.roster.group_of[agent] not in self._fixed

    def begin(self, seed: int) -> list[Arrival]:
        self.tally.forget_unfinished()
        self._scores[:] = 0
        return [it for play in self.plays for it in play.reset(seed + play.index)]

    def advance(self, player_of: Callable[[Arrival, str], Player]) -> list[Arrival]:
        """One step of every copy. `player_of` says who plays an agent of a group that learns."""
        asked: dict[Any, list[Arrival]] = defaultdict(list)
        for arrival in (it for play in self.plays for it in play.waiting):
            name = self.roster.group_of[arrival.agent]
            asked[self._fixed.get(name) or player_of(arrival, name)].append(arrival)
        actions: list[dict[Any, Any]] = [{} for _ in self.plays]
        for player, own in asked.items():
            for arrival, action in zip(own, player(own), strict=True):
                actions[arrival.copy][arrival.agent] = action
        arrivals, ended, gains = [], {}, np.zeros(self.num_envs)
        for index, play in enumerate(self.plays):
            if self.on_frame and not play.length:
                self.on_frame(*first_image(play.env))
            arrivals += play.step(actions[index])
            if self.on_frame:
                self.on_frame(*first_image(play.env))
            own_returns = [it for agent, it in play.returns.items() if self.is_own(index, agent)]
            score = sum(own_returns) / (len(own_returns) or 1)
            gains[index], self._scores[index] = score - self._scores[index], score if play.waiting else 0
            if not play.waiting:
                ended[index] = self._describe(play, score)
                arrivals += play.reset((play.seed * 69_069 + 1_234_567) % 2**31)
        self.tally(gains, ended, ended)
        self._ended = list(ended)
        return arrivals

    def reset_arrays(self, seed: int | None) -> Arrays:
        self._numbers = np.arange(self.num_envs) + (seed or 0)
        self.begin(seed or 0)
        return {}

    def step_arrays(self, actions: Array) -> Step:
        players, self.players = self.players or self._random, None

        def player_of(arrival: Arrival, name: str) -> Player:
            if self.is_own(arrival.copy, arrival.agent) or not self._opponents:
                return players[name]
            return self._opponents[self._opponent(arrival.copy)][name]

        self.advance(player_of)
        ended = np.isin(np.arange(self.num_envs), self._ended)
        return Step({}, np.zeros(self.num_envs), ended, np.zeros_like(ended), {})

    def raw_observations(self) -> Sequence[Any] | None:
        raise UserError("has several agents. To try a rule, give it to a group as its `policy`.", "env.id")

    def change(self, values: Mapping[str, Any]) -> None:
        for play in self.plays:
            set_values(play.env.unwrapped, values)

    def save_episodes(self) -> dict[str, Any]:
        """Most PettingZoo environments lose their state in a pickle, so episodes are played again."""
        roster = self.roster
        histories = [
            [
                [
                    (roster.agents.index(it), gym.flatten(roster.spaces[it][1], own))
                    for it, own in step.items()
                ]
                for step in play.history
            ]
            for play in self.plays
        ]
        return {
            "plays": [
                {
                    "seed": play.seed,
                    "agents": [[index for index, _ in step] for step in history],
                    "actions": np.concatenate([np.zeros(0), *(it for step in history for _, it in step)]),
                    "seen": self._fingerprint(play) if play.length <= LONGEST_HISTORY else None,
                }
                for play, history in zip(self.plays, histories, strict=True)
            ],
            "scores": self._scores.tolist(),
            "tally": self.tally.state_dict(),
        }

    def load_episodes(self, state: dict[str, Any]) -> bool:
        for play, saved in zip(self.plays, state["plays"], strict=True):
            play.reset(saved["seed"])
            start = 0
            for indices in saved["agents"]:
                actions = {}
                for agent in map(self.roster.agents.__getitem__, indices):
                    space = self.roster.spaces[agent][1]
                    actions[agent] = gym.unflatten(
                        space, saved["actions"][start : (start := start + gym.flatdim(space))]
                    )
                if actions.keys() != {it.agent for it in play.waiting}:
                    return False
                play.step(actions)
            if self._fingerprint(play) != saved["seen"]:
                return False
        self._scores[:] = state["scores"]
        self.tally.load_state_dict(state["tally"])
        return True

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._opened.close()
        super().close(raise_if_closed=False)

    def _opponent(self, copy: int) -> int:
        return int(self._numbers[copy] // len(self.sides) % len(self._opponents))

    def _fingerprint(self, play: Play) -> str:
        seen = repr([(it.agent, it.observation) for it in play.waiting]) + repr(play.returns)
        return hashlib.sha256(seen.encode()).hexdigest()

    def _describe(self, play: Play, score: float) -> dict[str, float]:
        returns = defaultdict(list)
        for agent, total in play.returns.items():
            if not self.sides or self.is_own(play.index, agent):
                returns[f"return/{self.roster.group_of[agent]}"].append(total)
        infos = {key: [it[key] for it in play.infos.values() if key in it] for key in self.settings.log_info}
        described = logged_values(self.settings, {key: np.mean(it) for key, it in infos.items() if it})
        if self._opponents:
            others = [it for agent, it in play.returns.items() if not self.is_own(play.index, agent)]
            described["match/result"] = float(np.sign(score - fmean(others or [0])))
            described["match/opponent"] = self._opponent(play.index)
        return described | {key: fmean(it) for key, it in returns.items()}


def _survey(play: Play, roster: Roster) -> tuple[set[str], bool]:
    """By random play: the groups that are given masks, and whether what one agent wins the others lose."""
    players = {name: random_player(roster, name) for name in roster.members}
    masked, sums, steps = set(), [], count()
    for seed in range(SURVEYED_EPISODES):
        play.reset(seed)
        while play.waiting and next(steps) < SURVEYED_STEPS:
            masked |= {roster.group_of[it.agent] for it in play.waiting if it.mask is not None}
            play.step({it.agent: players[roster.group_of[it.agent]]([it])[0] for it in play.waiting})
        sums.append((abs(sum(play.returns.values())), sum(map(abs, play.returns.values()))))
    net, gross = np.sum(sums, 0)
    return masked, bool(gross > 0 and net <= 1e-6 * gross)
