"""The Bellman operators on a sparse table, and exact solutions. A policy is [states, actions]."""

import numpy as np

from rlplug import Array, TrainingError
from rlplug.kit import kernel
from rlplug_classical.drawing import Model


@kernel
def _back_up(model: Model, values: Array, gamma: float, out: Array) -> None:
    for pair in range(len(out)):
        first, end = model.offsets[pair], model.offsets[pair + 1]
        total = 0.0 if end > first else -np.inf
        for row in range(first, end):
            later = 0.0 if model.ends[row] else values[model.next_states[row]]
            total += model.probabilities[row] * (model.rewards[row] + gamma * later)
        out[pair] = total


@kernel
def _value_states(q: Array, policy: Array, out: Array) -> None:
    for state in range(len(q)):
        best, expected = -np.inf, 0.0
        for action in range(q.shape[1]):
            best = max(best, q[state, action])
            if len(policy) and policy[state, action] > 0:
                expected += policy[state, action] * q[state, action]
        out[state] = 0.0 if best == -np.inf else expected if len(policy) else best


def action_values(model: Model, values: Array, gamma: float) -> Array:
    """One step ahead of `values`; minus infinity where an action is not allowed."""
    q = np.empty((len(values), model.actions))
    _back_up(model, values, gamma, q.reshape(-1))
    return q


def state_values(q: Array, policy: Array | None = None) -> Array:
    """Under the policy or, with none, the best action. A terminal state is worth 0."""
    values = np.empty(len(q))
    _value_states(q, np.empty((0, 0)) if policy is None else policy, values)
    return values


def is_settled(residual: float, values: Array, tolerance: float) -> bool:
    return bool(residual <= tolerance * max(1.0, values.max(), -values.min()))


def iterate(
    model: Model, gamma: float, policy: Array | None, values: Array, tolerance: float, sweeps: int
) -> tuple[Array, bool]:
    """Up to `sweeps` backups of `values`. Also says whether they have settled."""
    for _ in range(sweeps):
        before, values = values, state_values(action_values(model, values, gamma), policy)
        if is_settled(abs(values - before).max(), values, tolerance):
            return values, True
    return values, False


def solve(model: Model, gamma: float, policy: Array) -> Array:
    """The policy's values, from (I - gamma P) V = r."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import spsolve

    states = len(policy)
    chances = policy.ravel().repeat(np.diff(model.offsets)) * model.probabilities
    sources = np.arange(states).repeat(np.diff(model.offsets[:: model.actions]))
    rewards = np.bincount(sources, chances * model.rewards, states)
    goes_on = (chances > 0) & ~model.ends
    if gamma == 1:
        # Among states that are never left the system is singular. They are worth 0, or no finite amount.
        edges = sources[goes_on], model.next_states[goes_on]
        _, groups = connected_components(
            sparse.coo_array((chances[goes_on], edges), (states, states)), connection="strong"
        )
        leaves = (chances > 0) & (model.ends | (groups[sources] != groups[model.next_states]))
        is_trapped = ~np.isin(groups, groups[sources[leaves]])
        if rewards[is_trapped].any():
            raise TrainingError("With gamma = 1 this policy has no finite value: its rewards never end.")
        goes_on &= ~is_trapped[sources]
    moves = sparse.csc_array(
        (chances[goes_on], (sources[goes_on], model.next_states[goes_on])), (states, states)
    )
    return spsolve(sparse.eye_array(states, format="csc") - gamma * moves, rewards)


def improve(q: Array, policy: Array) -> Array:
    """The greedy policy. Where the old one is as good it stays, or ties could go round for ever."""
    best = state_values(q)
    greedy = np.eye(q.shape[1])[q.argmax(1)] * np.isfinite(q).any(1, keepdims=True)
    stays = state_values(q, policy) >= best - 1e-9 * np.maximum(1, abs(best))
    return np.where(stays[:, None], policy, greedy)


def reachable(model: Model) -> Array:
    """Whether an episode can act in each state."""
    offsets = model.offsets[:: model.actions]
    is_reached = np.diff(model.cumulative_starts, prepend=0) > 0
    pending = [] if is_reached.all() else is_reached.nonzero()[0].tolist()
    while pending:
        rows = slice(offsets[state := pending.pop()], offsets[state + 1])
        found = model.next_states[rows][(model.probabilities[rows] > 0) & ~model.ends[rows]]
        pending += set(found[~is_reached[found]].tolist())
        is_reached[found] = True
    return is_reached
