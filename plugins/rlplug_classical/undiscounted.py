"""What gamma = 1 needs: values may be infinite, and a best action may be one that never gets anywhere."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from rlplug import Array, UserError
from rlplug_classical import bellman
from rlplug_classical.drawing import Model

TIE = 1e-7  # of the largest value, and well above what a planner's tolerance leaves


def steps_to(model: Model, usable: Array, goals: Array) -> Array:
    """The fewest steps, with luck, from each state to an end or to one of `goals`, by `usable` actions."""
    states, pairs = len(usable), _pairs(model)
    rows = usable.ravel()[pairs] & (model.probabilities > 0)
    targets = np.where(model.ends, states, model.next_states)[rows]
    backwards = sparse.csr_array(
        (np.ones(len(targets)), (targets, pairs[rows] // model.actions)), (states + 1,) * 2
    )
    sources = [*goals.nonzero()[0], states]
    return dijkstra(backwards, indices=sources, unweighted=True, min_only=True)[:-1]


def best_actions(q: Array) -> Array:
    values = bellman.state_values(q)
    return q >= values[:, None] - TIE * abs(values).max()


def progressing_policy(model: Model, q: Array) -> tuple[Array, bool]:
    """Among each state's best actions, one that leads on to an end. Also says if that earns every value.

    Where no best action leads to an end, it leads to a state with nothing left to earn.
    """
    best, values, pairs = best_actions(q), bellman.state_values(q), _pairs(model)
    to_end = steps_to(model, best, best.sum(1) == 0)
    is_spent = abs(values) <= TIE * abs(values).max()
    distance = np.where(np.isfinite(to_end), to_end, steps_to(model, best, is_spent))
    is_nearer = model.ends | (distance[model.next_states] < distance[pairs // model.actions])
    progress = np.bincount(pairs, model.probabilities * is_nearer, best.size).reshape(best.shape)
    chosen = np.where(best, progress, -1).argmax(1)
    return (np.arange(model.actions) == chosen[:, None]) * best.astype(float), bool(
        np.isfinite(distance).all()
    )


def require_finite(model: Model, policy: Array | None, values: Array, sweeps: int) -> None:
    """Raises if further sweeps prove that the values, of `policy` or the optimal ones, have no limit.

    They have none where a set of states is never left, and the same sweeps move all its values one way.
    """
    q = bellman.action_values(model, values, 1.0)
    allowed, margin = np.isfinite(q), TIE * max(abs(values).max(), abs(model.rewards).max())
    if policy is None:
        best = best_actions(q)
        trials = [(1, best / np.maximum(best.sum(1, keepdims=True), 1)), (-1, None)]
    else:
        trials = [(1, policy), (-1, policy)]
    for sign, followed in trials:
        later, has_settled = bellman.iterate(model, 1.0, followed, values, 1e-12, sweeps)
        is_moving = sign * (later - values) > margin
        if np.isinf(steps_to(model, allowed if followed is None else followed > 0, ~is_moving)).any():
            raise endless("rewards never end" if sign > 0 else "costs never end")
    if not has_settled and np.array_equal(later, values):
        raise endless("rewards go up and down for ever")


def endless(cause: str) -> UserError:
    return UserError(
        f"is 1, and some states have no finite value: their {cause}. Lower it.", "algorithm.gamma"
    )


def _pairs(model: Model) -> Array:
    return np.arange(len(model.offsets) - 1).repeat(np.diff(model.offsets))
