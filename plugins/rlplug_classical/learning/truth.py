"""How far an estimate is from the exact solution."""

import numpy as np

from rlplug import Array, Report, TransitionTable
from rlplug_classical import bellman
from rlplug_classical.drawing import Model

MOST_WORK = 2_000_000_000  # transitions times sweeps, which is some ten seconds
MOST_SWEEPS = 50_000


class Truth:
    """The values of `policy` or, with none, the optimal ones, in the states that an episode can reach."""

    def __init__(self, table: TransitionTable, model: Model, gamma: float, policy: Array | None) -> None:
        sweeps = min(MOST_WORK // len(table.rewards) + 1, MOST_SWEEPS)
        values, self.is_known = bellman.iterate(model, gamma, policy, np.zeros(table.states), 1e-10, sweeps)
        self.states = (bellman.reachable(model) & ~table.is_terminal).nonzero()[0]
        self.values, self.is_optimal = values[self.states], policy is None
        self.q = bellman.action_values(model, values, gamma)[self.states]

    def log(self, report: Report, values: Array | None, chances: Array) -> None:
        if values is not None:
            report.log("value_error", float(np.sqrt(np.square(values - self.values).mean())))
        if self.is_optimal:
            chosen = self.q[np.arange(len(chances)), chances.argmax(1)]
            report.log("optimal_actions", float(np.isclose(chosen, self.values, 1e-7, 1e-9).mean()))
