"""Tiny tasks with known answers. Each episode is one of them, drawn at random, so one training tries all."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

GAMMA = 0.5
TOLERANCE = 0.2
CONSTANT, OTHER, EARLY, LATE, CUT, LEFT, RIGHT = range(7)
# The constant task comes often, so that the start of a new episode is worth far more than 0.
STARTS = [CONSTANT] * 4 + [OTHER, EARLY, CUT, LEFT, RIGHT]
REWARDS = {CONSTANT: 2.0, OTHER: -1.0, EARLY: 0.0, LATE: -2.0, CUT: 0.0}
BEST_AMOUNTS = {LEFT: -0.5, RIGHT: 0.5}


class Probes(gymnasium.Env[Any, Any]):
    """EARLY leads to LATE. So does CUT, where a time limit then falls. All else terminates at once.

    A terminal observation is CONSTANT, which shows if anything bootstraps from it.
    """

    def __init__(self, is_continuous: bool) -> None:
        self.observation_space = spaces.Discrete(7)
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)
        # The model, in the form of Gymnasium's toy-text tasks.
        self.P = [[[(1.0, *_outcome(state, action))] for action in range(2)] for state in range(7)]
        self.initial_state_distrib = np.bincount(STARTS) / len(STARTS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = STARTS[self.np_random.integers(len(STARTS))]
        return self.state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        is_cut = self.state == CUT
        self.state, reward, terminated = _outcome(self.state, action)
        return self.state, reward, terminated, is_cut, {}


def _outcome(state: int, action: Any) -> tuple[int, float, bool]:
    reward = REWARDS[state] if state in REWARDS else 1 - 2 * abs(amount(action) - BEST_AMOUNTS[state])
    return (LATE, reward, False) if state in (EARLY, CUT) else (CONSTANT, reward, True)


def amount(action: Any) -> float:
    """A continuous action, or -0.5 and 0.5 for the discrete ones."""
    return float(action[0]) if np.ndim(action) else action - 0.5


def diagnose(value: Callable[[int], float] | None, act: Callable[[int], Any] | None) -> str | None:
    """The first thing that is wrong with what an agent has learned, if any is."""
    return (value and _diagnose_values(value)) or (act and _diagnose_actions(act)) or None


def _diagnose_values(value: Callable[[int], float]) -> str | None:
    constant, other, early, late, cut = (value(state) for state in range(5))
    ends = np.array([constant, other, late])
    truths = np.array([REWARDS[CONSTANT], REWARDS[OTHER], REWARDS[LATE]])
    found = "One-step episodes that pay 2, -1 and -2 are valued at {:.2f}, {:.2f} and {:.2f}.".format(*ends)
    if not np.isfinite(ends).all():
        return f"gives values that are not finite. {found}"
    if abs(ends - truths).max() > TOLERANCE:
        factor = ends @ truths / (truths @ truths)
        if np.ptp(ends) < TOLERANCE / 4 and abs(constant) > TOLERANCE:
            return f"ignores the observation. {found}"
        if (ends - truths).min() > TOLERANCE and np.ptp(ends - truths) < 2 * TOLERANCE:
            return f"bootstraps past termination: what follows an episode's end must count as 0. {found}"
        if abs(factor) > 0.3 and abs(ends - factor * truths).max() < TOLERANCE:
            return f"learns from rewards that are multiplied by about {factor:.1f}. {found}"
        if abs(ends - truths.clip(-1, 1)).max() < TOLERANCE:
            return f"learns from clipped rewards. {found}"
        return f"does not learn the value of an immediate reward. {found}"
    if abs(early - GAMMA * REWARDS[LATE]) > TOLERANCE:
        found = (
            f"With gamma = {GAMMA}, a reward of -2 one step ahead is worth -1, and is valued at {early:.2f}."
        )
        if abs(early) < TOLERANCE:
            return f"does not carry a delayed reward back. {found}"
        return (
            f"does not discount. {found}" if abs(early - late) < TOLERANCE else f"discounts wrongly. {found}"
        )
    if abs(cut - GAMMA * REWARDS[LATE]) > TOLERANCE:
        found = f"The step before a time limit is worth -1, and is valued at {cut:.2f}."
        if abs(cut) < TOLERANCE:
            return f"treats a time limit as a termination: only `terminated` ends the return. {found}"
        return f"bootstraps a time limit from another observation than the episode's last. {found}"
    return None


def _diagnose_actions(act: Callable[[int], Any]) -> str | None:
    amounts = np.array([amount(act(state)) for state in BEST_AMOUNTS])
    if abs(amounts - list(BEST_AMOUNTS.values())).max() > 0.4:
        if amounts[0] > 0.4 and amounts[1] < -0.4:
            return (
                "prefers the worse action: a sign is wrong in its policy's loss or in its choice of action."
            )
        return "does not learn to pick the action that pays more."
    return None
