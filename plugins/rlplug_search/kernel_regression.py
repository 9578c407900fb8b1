"""KR-UCT (Yee, Lisý and Bowling, 2016): neighbouring actions share their visits and their returns.

Its nodes gain actions as the search goes on, so they do not fit the arrays of `tree`. Each visit draws
the execution noise anew, in the simulator; a child is met again only if the outcome repeats.
"""

import random
from collections.abc import Sequence
from math import inf, log, sqrt
from typing import Any

import numpy as np
from scipy.stats import qmc

from rlplug import Array, Learner, Setup, Simulator
from rlplug_search.acting import ActingLearner, Planner
from rlplug_search.agent import SearchAgent, Thought
from rlplug_search.settings import DEFAULT_HORIZON, KrUctSettings
from rlplug_search.worlds import fingerprint


class Node:
    """For each action a, W(a) = sum of K(a, b) n(b), and the same sum of the returns."""

    def __init__(self, actions: Array, settings: KrUctSettings) -> None:
        self.actions, self.settings = actions, settings
        self.own_visits, self.own_totals, self.weights, self.totals = np.zeros((4, len(actions)))
        self.visits, self.low, self.high = 0, inf, -inf
        self.children: dict[tuple[int, int], Node | None] = {}

    def kernel(self, actions: Array) -> Array:
        """Between these, [..., dimensions], and each of its own."""
        distances = np.square(actions[..., None, :] - self.actions).sum(-1)
        return np.exp(distances / (-2 * self.settings.bandwidth**2))

    def bounds(self, direction: int) -> Array:
        """Upper or lower confidence bounds, for the actions that have been tried."""
        weights = np.maximum(self.weights, 1e-9)
        scale = self.settings.exploration * ((self.high - self.low) / 2 or 1)
        bounds = self.totals / weights + direction * scale * np.sqrt(log(max(weights.sum(), 1)) / weights)
        return np.where(self.own_visits > 0, bounds, -inf)

    def select(self) -> int:
        settings = self.settings
        if self.visits < settings.initial_actions:
            return self.visits
        best = int(self.bounds(1).argmax())
        if len(self.actions) - settings.initial_actions >= settings.widening * sqrt(self.visits):
            return best
        near = np.random.normal(
            self.actions[best], settings.bandwidth, (settings.candidates, self.actions.shape[1])
        )
        near = near.clip(-1, 1)
        closeness = self.kernel(near)
        new = int((closeness @ self.own_visits).argmin())
        self.weights = np.append(self.weights, closeness[new] @ self.own_visits)
        self.totals = np.append(self.totals, closeness[new] @ self.own_totals)
        self.own_visits, self.own_totals = np.append(self.own_visits, 0), np.append(self.own_totals, 0)
        self.actions = np.vstack([self.actions, near[new]])
        return len(self.actions) - 1

    def add(self, index: int, value: float) -> None:
        closeness = self.kernel(self.actions[index])
        self.weights += closeness
        self.totals += closeness * value
        self.own_visits[index] += 1
        self.own_totals[index] += value
        self.visits, self.low, self.high = self.visits + 1, min(self.low, value), max(self.high, value)


class KrUctAgent(SearchAgent):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic, None)
        self.settings: KrUctSettings = setup.settings
        halton = qmc.Halton(setup.spaces.action.shape[0], scramble=False)
        self._spread = halton.random(self.settings.initial_actions)

    def think(self, starts: Sequence[Any]) -> list[Thought]:
        thoughts = []
        for simulator, _ in starts:
            root = self._node()
            for _ in range(self.settings.simulations):
                self._simulate(root, simulator)
            values = np.where(root.own_visits > 0, root.totals / np.maximum(root.weights, 1e-9), np.nan)
            shares, best = root.own_visits / root.visits, int(root.bounds(-1).argmax())
            thoughts.append(Thought(root.actions.astype(np.float32), shares, values, best))
        return thoughts

    def _node(self) -> Node:
        return Node((self._spread + np.random.random(self._spread.shape[1])) % 1 * 2 - 1, self.settings)

    def _simulate(self, root: Node, simulator: Simulator) -> None:
        simulator.rewind()
        node: Node | None = root
        path: list[tuple[Node | None, int, float]] = []
        for _ in range(self.settings.horizon or DEFAULT_HORIZON):
            index = node.select() if node else 0
            action = node.actions[index] if node else [random.uniform(-1, 1) for _ in root.actions[0]]
            observation, reward, has_ended, _ = simulator.step(self.spaces.decode(np.array([action]))[0])
            path.append((node, index, reward))
            if has_ended:
                break
            if node:  # an outcome becomes a node when it is met for the second time
                key, children = (index, fingerprint(observation)), node.children
                node = children[key] = (children[key] or self._node()) if key in children else None
        value = 0.0
        for node, index, reward in reversed(path):
            value = reward + self.settings.gamma * value
            if node:
                node.add(index, value)


class KrUct(Planner):
    """A step is one simulation."""

    @classmethod
    def make_agent(cls, setup: Setup) -> SearchAgent:
        return KrUctAgent(setup)

    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        return ActingLearner(setup, KrUctAgent(setup), setup.settings.simulations)
