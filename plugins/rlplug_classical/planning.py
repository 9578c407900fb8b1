"""Dynamic programming. A step is one sweep over the table, or one round of evaluation and improvement."""

from abc import abstractmethod
from typing import Any

import numpy as np

from rlplug import Array, Learner, Report, Setup, TrainingError, UserError
from rlplug_classical import bellman, undiscounted
from rlplug_classical.algorithm import Classical, tensors
from rlplug_classical.drawing import Model
from rlplug_classical.features import States
from rlplug_classical.policies import read_policy

MOST_SWEEPS = 1_000_000


class Planner(Classical, Learner):
    headline = "bellman_residual"
    converges = True
    values: Array
    policy: Array | None = None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.table is None:
            raise UserError(
                f"needs a transition table, and {setup.recipe.env.settings.id} has none that says all that "
                "its step does. Try q-learning, which needs only steps.",
                "algorithm.name",
            )
        self.model, self.allowed, self.gamma = Model.of(self.table), self.table.allowed, self.settings.gamma
        self.values = np.zeros(self.table.states)
        if hasattr(self.settings, "policy"):
            where = States.of(setup.spaces), self.table.actions, self.table
            self.policy = read_policy(self.settings.policy, "algorithm.policy", *where)
        self._report, self._is_finished = Report(), False

    @abstractmethod
    def step(self) -> bool:
        """Says whether it has converged."""

    def advance(self, now: int, steps: int) -> int:
        for taken in range(steps):
            if self._is_finished or self.setup.team.is_stopping():
                return taken
            self._is_finished = self.step()
            self._report.updates += 1
            if not self._is_finished:
                self.require_finite(self.policy, self.values, now + taken + 1)
        return steps

    def require_finite(self, policy: Array | None, values: Array, sweeps: int) -> None:
        """It looks ever more seldom, and so costs less than the sweeps do. 60 fits most cycles' lengths."""
        if self.gamma == 1 and sweeps % 240 == 0 and (sweeps // 240).bit_count() == 1:
            undiscounted.require_finite(self.model, policy, values, sweeps // 4)

    def report(self) -> Report:
        report, self._report = self._report, Report()
        report.finished = self._is_finished
        return report

    def log_residual(self, residual: float, bound: str, factor: float) -> bool:
        """Logs `factor` times the residual over (1 - gamma) too. Says whether the values have settled."""
        assert self.table is not None
        self._report.log("bellman_residual", residual)
        self._report.log("start_value", float(self.table.starts @ self.values))
        if self.gamma < 1:
            self._report.log(bound, factor * residual / (1 - self.gamma))
        return bellman.is_settled(residual, self.values, self.settings.tolerance)

    def ahead(self) -> Array:
        return bellman.action_values(self.model, self.values, self.gamma)

    def agent_state(self) -> dict[str, Any]:
        q, policy = self.ahead(), self.policy
        if self.gamma == 1 and self.improves_policy:
            policy = undiscounted.progressing_policy(self.model, q)[0]
        q[~self.allowed] = 0
        return tensors({"values": q, "policy": policy, "allowed": self.allowed})

    def state_dict(self) -> dict[str, Any]:
        return tensors({"values": self.values, "policy": self.policy})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, saved in state.items():
            getattr(self, key)[...] = saved.numpy()

    def load_agent_state(self, state: dict[str, Any]) -> None:
        self.values = bellman.state_values(
            np.where(self.allowed, state["values"].numpy(), -np.inf), self.policy
        )


class PolicyEvaluation(Planner):
    improves_policy = False

    def step(self) -> bool:
        assert self.policy is not None
        if is_direct := self.settings.method == "direct":
            self.values = bellman.solve(self.model, self.gamma, self.policy)
        before, self.values = self.values, bellman.state_values(self.ahead(), self.policy)
        return (
            self.log_residual(float(abs(self.values - before).max()), "value_error_bound", self.gamma)
            or is_direct
        )


class ValueIteration(Planner):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.q = np.zeros(self.allowed.shape) if self.settings.values == "action" else None

    def step(self) -> bool:
        if not self._sweep():
            return False
        if self.gamma == 1:
            policy, is_earned = undiscounted.progressing_policy(self.model, self.ahead())
            if not is_earned:
                # Waiting has put a cost off beyond the last sweep. From a real policy's values none can be.
                values = bellman.solve(self.model, 1.0, policy)
                is_same, self.values = np.allclose(values, self.values), values
                return is_same
        return True

    def _sweep(self) -> bool:
        """The bounds are those of Williams and Baird (1993). A sweep only shrinks the residual."""
        q = self.ahead()
        before, self.values = self.values, bellman.state_values(q)
        if self.q is None:
            return self.log_residual(
                float(abs(self.values - before).max()), "policy_loss_bound", 2 * self.gamma
            )
        q[~self.allowed] = 0
        residual, self.q = float(abs(q - self.q).max()), q
        return self.log_residual(residual, "policy_loss_bound", 2)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | tensors({"q": self.q})


class PolicyIteration(Planner):
    def step(self) -> bool:
        assert self.policy is not None
        self.values = self._evaluate(self.policy)
        q = self.ahead()
        before, self.policy = self.policy, bellman.improve(q, self.policy)
        changed = int((before != self.policy).any(1).sum())
        self._report.log("states_changed", changed)
        self.log_residual(
            float(abs(bellman.state_values(q) - self.values).max()), "policy_loss_bound", 2 * self.gamma
        )
        return not changed

    def load_agent_state(self, state: dict[str, Any]) -> None:
        assert self.policy is not None
        saved = state["values"].numpy()
        self.policy = bellman.improve(np.where(self.allowed, saved, -np.inf), self.policy)
        super().load_agent_state(state)

    def _evaluate(self, policy: Array) -> Array:
        if self.settings.method == "direct":
            return bellman.solve(self.model, self.gamma, policy)
        values = self.values
        for sweeps in range(1, MOST_SWEEPS):
            self.setup.team.is_stopping()  # a sign of life; a round is not cut short
            values, has_settled = bellman.iterate(
                self.model, self.gamma, policy, values, self.settings.tolerance, 1
            )
            if has_settled:
                return values
            self.require_finite(policy, values, sweeps)
        raise TrainingError(f"A policy's values have not settled in {MOST_SWEEPS:,} sweeps. Lower gamma.")
