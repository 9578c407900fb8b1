"""Plays itself, learns from the latest games, and repeats."""

import time
from contextlib import closing
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import one_hot

from rlplug import Learner, Model, Objective, Report, Setup, Update
from rlplug_search.alphazero.agent import AlphaZeroAgent
from rlplug_search.alphazero.network import AlphaZeroLoss, PolicyAndValue
from rlplug_search.alphazero.records import read_positions
from rlplug_search.alphazero.self_play import SelfPlay
from rlplug_search.alphazero.window import Window
from rlplug_search.games.environment import Matches
from rlplug_search.games.game import Game
from rlplug_search.games.opponents import AgentOpponent


class AlphaZeroLearner(Learner):
    """A step is one move of self-play."""

    def __init__(self, setup: Setup, game: Game) -> None:
        self.setup, self.settings, self.game = setup, setup.settings, game
        team, settings, mode = setup.team, setup.settings, setup.recipe.run.compile
        self.network = PolicyAndValue(setup)
        self.objective = Objective(setup, self.network.parameters()).to(team.device)
        loss = AlphaZeroLoss(self.network, settings.weight_decay)
        self.update = Update(loss, self.objective, "off" if mode == "auto" else mode, team)
        self._average([self.update.weights])
        self.champion = deepcopy(self.network) if settings.gate_period else self.network
        """The network that plays, and that is saved as the agent."""
        planes, moves = game.permutations(settings.symmetries)
        self.window, self.updates, self._owed = Window(settings.window, planes, moves), 0, 0.0
        self._report, self._studied = Report(), 0

    @cached_property
    def self_play(self) -> SelfPlay:
        """Built on first use, when each rank has its own random state."""
        self_play = SelfPlay(self.game, self.settings, self.setup.recipe.env.settings.num_envs)
        self_play.search.use(self.champion)
        return self_play

    def advance(self, now: int, steps: int) -> int:
        team, taken = self.setup.team, 0
        if self.setup.recipe.data and not self._study(self.setup.recipe.data.settings.path):
            return 0
        while taken < steps and team.all_agree(self._play()):
            self.window.extend(self.self_play.collect())
            self._learn(self.objective.lr.at(now + taken * team.size))
            taken += self.self_play.frames_per_batch
        return taken

    def report(self) -> Report:
        reports = [self._report, self.self_play.report, self.update.report()]
        self._report, self.self_play.report = Report(), Report()
        return Report.combine(reports)

    def model_for_callbacks(self) -> Model:
        return self.update.model_for_callbacks()

    def agent_state(self) -> dict[str, Any]:
        return self.champion.state_dict()

    def load_agent_state(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state)
        self._promote()

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "champion": self.champion.state_dict(),
            "optimizer": self.update.state_dict(),
            "updates": self.updates,
            "owed": self._owed,
            "studied": self._studied,
            "window": self.window.state_dict(),
            "self_play": self.self_play.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.adopt(state, 0)
        self.window.load_state_dict(state["window"])
        return (
            []
            if self.self_play.load_state_dict(state["self_play"])
            else ["The searches under way start anew."]
        )

    def adopt(self, state: dict[str, Any], now: int) -> None:
        self.champion.load_state_dict(state["champion"])
        self.network.load_state_dict(state["network"])
        self.update.load_state_dict(state["optimizer"])
        self.updates, self._owed = state["updates"], state["owed"]
        self._studied = state.get("studied", 0)
        self.self_play.search.use(self.champion)

    def _study(self, path: str) -> bool:
        """Learns from the recorded games before any self-play. False if a stop has come first."""
        settings, team = self.settings, self.setup.team
        if self._studied >= settings.record_updates:
            return True
        positions = read_positions(path, self.game)
        records = Window(len(positions), *self.game.permutations(settings.symmetries))
        records.extend(positions.set("policy", one_hot(positions.pop("move"), self.game.move_count).byte()))
        while self._studied < settings.record_updates:
            if not team.all_agree(not team.is_stopping()):
                return False
            sample = records.sample(settings.batch_size)
            self.update(sample.set("policy", sample["policy"].float()))
            self._studied += 1
        self._average([buffer for buffer in self.network.buffers() if buffer.is_floating_point()])
        self._promote()
        return True

    def _play(self) -> bool:
        search, began = self.self_play.search, time.perf_counter()
        search.evaluations, search.batches, search.network_seconds = 0, 0, 0.0
        is_full = self.self_play.fill(self.setup.team.is_stopping)
        if search.batches:
            self._report.log("network_time_share", search.network_seconds / (time.perf_counter() - began))
            self._report.log("evaluation_batch", search.evaluations, search.batches)
            self._report.counts["evaluations"] += search.evaluations
        return is_full

    def _learn(self, lr: float) -> None:
        settings = self.settings
        is_short = torch.tensor(float(len(self.window) < min(settings.batch_size, settings.window)))
        if self._average([is_short.to(self.setup.team.device)])[0]:
            return
        self._owed += settings.replay_ratio * self.self_play.frames_per_batch / settings.batch_size
        before = self.updates
        while self._owed >= 1:
            self.setup.team.is_stopping()  # shows that it has not hung
            rate = lr * 0.1 ** sum(self.updates >= drop for drop in settings.lr_drops)
            self.objective.lr.value.fill_(rate)
            self._report.log("lr", rate)
            self.update(self.window.sample(settings.batch_size))
            self.updates, self._owed = self.updates + 1, self._owed - 1
        self._average([buffer for buffer in self.network.buffers() if buffer.is_floating_point()])
        period = settings.gate_period or 1
        if self.updates // period > before // period and (not settings.gate_period or self._wins_gate()):
            self._promote()

    def _promote(self) -> None:
        self.champion.load_state_dict(self.network.state_dict())
        self.self_play.search.use(self.champion)

    def _wins_gate(self) -> bool:
        games, env_settings = (
            self.settings.gate_games + self.settings.gate_games % 2,
            self.setup.recipe.env.settings,
        )
        challenger, champion = (AlphaZeroAgent(self.setup, it) for it in (self.network, self.champion))
        champion.deterministic = True
        seed, points = 2 * self.setup.seed(f"gate after {self.updates}"), 0.0
        with closing(Matches(self.game, games, [AgentOpponent(champion)], env_settings.opening_moves)) as env:
            challenger.watch(env)
            observation = env.restart(seed)
            while len(env.idle) < games:
                observation = env.step_arrays(
                    challenger.act_batch(observation, np.ones(games), True)
                ).observation
                for episode in env.take_episodes():
                    points += (episode.score + 1) / 2 * (episode.env_index not in env.idle)
                    env.idle.add(episode.env_index)
        score = float(self._average([torch.tensor(points / games, device=self.setup.team.device)])[0])
        self._report.log("gate_score", score)
        self._report.counts["promotions"] += score > self.settings.gate_score
        return score > self.settings.gate_score

    def _average(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        for tensor in tensors if self.setup.team.average else ():
            self.setup.team.average(tensor)  # type: ignore[misc]
        return tensors
