"""Transition tables of environments that have one in `P`, as Gymnasium's toy-text tasks do."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlplug import TransitionTable, UserError

MOVES = {"FrozenLakeEnv": "left down right up", "CliffWalkingEnv": "up right down left"}
MOVES["TaxiEnv"] = "south north east west pickup dropoff"


def read_table(env: Any, is_masked: bool) -> TransitionTable | None:
    """None unless the table says all that stepping the environment would."""
    limit = None
    while env is not env.unwrapped:
        if type(env).__name__ not in ("Checked", "TimeLimit"):
            return None
        limit, env = limit or getattr(env, "_max_episode_steps", None), env.env
    both = env.observation_space, env.action_space
    if not all(isinstance(space, spaces.Discrete) and space.start == 0 for space in both):
        return None
    if (
        not hasattr(env, "P")
        or not hasattr(env, "initial_state_distrib")
        or getattr(env, "fickle_passenger", False)
    ):
        return None
    name = type(env).__name__
    if is_masked and name != "TaxiEnv":  # only stepping shows the masks
        return None
    try:
        rows = [
            (state, action, after, chance, reward, ends)
            for state in range(both[0].n)
            if not isinstance(env.P, dict) or state in env.P
            for action in range(both[1].n)
            if not is_masked or env.action_mask(state)[action]
            for chance, after, reward, ends in env.P[state][action]
        ]
        starts = np.asarray(env.initial_state_distrib, np.float64).reshape(both[0].n)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            "P[state][action] should list (probability, next state, reward, terminated), and "
            f"initial_state_distrib have an entry for each state: {type(error).__name__}: {error}"
        ) from error
    # A state that is only ever entered at an episode's end may have rows that nothing follows.
    terminal = {row[2] for row in rows if row[5]} - {*starts.nonzero()[0]}
    terminal -= {row[2] for row in rows if not row[5] and row[0] not in terminal}
    grid = (
        (env.nrow, env.ncol) if name == "FrozenLakeEnv" else env.shape if name == "CliffWalkingEnv" else None
    )
    if not (rows := [row for row in rows if row[0] not in terminal]):
        return None
    names = MOVES[name].split() if name in MOVES else None
    table = TransitionTable.from_columns(
        list(zip(*rows, strict=True)), int(both[1].n), starts, time_limit=limit, action_names=names, grid=grid
    )
    if not is_masked and not table.allowed[~table.is_terminal].all():
        raise UserError("P should list outcomes for each action of a state, or for none")
    return table
