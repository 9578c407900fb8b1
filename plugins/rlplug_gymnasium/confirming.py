"""Steps an environment, to see whether its transition table says what it does."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from rlplug import TransitionTable

STEPS_PER_PAIR = 50
LEAST_STEPS, MOST_STEPS = 5000, 100_000
RESETS = 200
START = -1
"""Stands for the pair of a state and an action, where the outcome is an episode's first state."""
Outcome = tuple[int, float, bool]


class Disagreement(Exception):
    pass


def confirm(table: TransitionTable, env: Any) -> TransitionTable:
    """The table, with any time limit that the bare environment keeps itself. Raises `Disagreement`."""
    witness, allowed = _Witness(table, env), table.allowed
    pairs = np.flatnonzero(allowed).tolist()
    budget = min(max(STEPS_PER_PAIR * len(pairs), LEAST_STEPS), MOST_STEPS)
    for seed in range(RESETS):
        state = witness.reset(seed)
    # Whole episodes show what depends on the past, such as a toll after the twentieth step.
    tries, age, longest, limits = np.where(allowed, 0, np.inf), 0, 0, set()
    for _ in range(budget):
        tries[state, action := int(tries[state].argmin())] += 1
        state, terminated, truncated = witness.step(state, action)
        age += 1
        limits |= {age} if truncated else set()
        longest = max(longest, age + (not terminated and not truncated))
        if terminated or truncated or age == table.time_limit:
            state, age = witness.reset(), 0
    # Gymnasium's toy-text tasks keep their state in `s`, so every pair can be tried, however remote.
    if witness.reset() == getattr(env, "s", None) and "s" in vars(env):
        for pair in pairs * max(budget // len(pairs), 1):
            witness.reset()
            env.s = pair // table.actions
            witness.step(*divmod(pair, table.actions))
    witness.require_likely()
    return replace(table, time_limit=longest) if limits == {longest} else table


class _Witness:
    def __init__(self, table: TransitionTable, env: Any) -> None:
        self.table, self.env = table, env
        self._chances = {
            START: Counter({(it, 0.0, False): p for it, p in enumerate(table.starts.tolist()) if p})
        }
        self._counts: dict[int, Counter[Outcome]] = defaultdict(Counter)

    def reset(self, seed: int | None = None) -> int:
        state = int(self.env.reset(seed=seed)[0])
        if (state, 0.0, False) not in self._chances[START]:
            raise Disagreement(f"reset begins in state {state}, which initial_state_distrib does not have")
        self._counts[START][state, 0.0, False] += 1
        return state

    def step(self, state: int, action: int) -> tuple[int, bool, bool]:
        after, reward, terminated, truncated, _ = self.env.step(action)
        chances = self._outcomes(pair := state * self.table.actions + action)
        for outcome in chances:
            if outcome[::2] == (after, terminated) and math.isclose(
                outcome[1], reward, rel_tol=1e-6, abs_tol=1e-12
            ):
                self._counts[pair][outcome] += 1
                return outcome[0], outcome[2], bool(truncated)
        raise Disagreement(
            f"step gives state {after} and reward {reward}{' and terminates' * bool(terminated)} for action "
            f"{action} in state {state}, which P does not list"
        )

    def require_likely(self) -> None:
        """A G-test over all pairs, which a true table fails less than once in a billion."""
        statistic, freedom = 0.0, 0
        for pair, counts in self._counts.items():
            chances, total = self._chances[pair], counts.total()
            statistic += 2 * sum(
                count * math.log(count / total / chances[it]) for it, count in counts.items()
            )
            freedom += len(chances) - 1
            # Where outcomes outnumber the tries, the statistic's mean outgrows their count.
            statistic -= 2 * sum(max(-math.log(total * chances[it]), 0) for it in counts)
        if statistic > 1.5 * freedom + 10 * math.sqrt(freedom) + 40:
            raise Disagreement("step or reset gives its outcomes with other probabilities")

    def _outcomes(self, pair: int) -> Any:
        if pair not in self._chances:
            table, self._chances[pair] = self.table, Counter()
            for row in range(table.offsets[pair], table.offsets[pair + 1]):
                if chance := table.probabilities[row]:
                    outcome = int(table.next_states[row]), float(table.rewards[row]), bool(table.ends[row])
                    self._chances[pair][outcome] += chance
        return self._chances[pair]
