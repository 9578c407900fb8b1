"""Resignation, with its threshold kept low enough that few games are given up wrongly."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from rlplug_search.settings import AlphaZeroSettings

REMEMBERED, LEAST_EVIDENCE = 1000, 20


class Resignation:
    def __init__(self, settings: AlphaZeroSettings, evidence: Iterable[tuple[float, bool]] = ()) -> None:
        self.settings = settings
        self.evidence = deque(evidence, REMEMBERED)
        """For each player of a game that was played out: their lowest value, and if they did not lose."""
        self._adjust()

    def add(self, lowest: float, was_saved: bool) -> None:
        self.evidence.append((lowest, was_saved))
        self._adjust()

    def _adjust(self) -> None:
        """The highest threshold that would seldom have been wrong. Until there is one, nobody resigns."""
        ranked = np.array(sorted(self.evidence)).reshape(-1, 2)
        counts = np.arange(1, len(ranked) + 1)
        wrong = ranked[:, 1].cumsum() / counts
        # The next value up is the threshold under which exactly these would have resigned.
        limits = np.minimum(np.append(ranked[1:, 0], 0), self.settings.resign_below)
        is_safe = (wrong <= self.settings.false_resignations) & (counts >= LEAST_EVIDENCE)
        safe = np.flatnonzero(is_safe & (ranked[:, 0] < limits))
        self.threshold = float(limits[safe[-1]]) if len(safe) else -np.inf
