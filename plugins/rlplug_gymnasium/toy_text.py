"""Transition tables of environments that have one in `P`, as Gymnasium's toy-text tasks do."""

from typing import Any

from gymnasium import spaces

from rlplug import TransitionTable

MOVES = {"FrozenLakeEnv": "left down right up", "CliffWalkingEnv": "up right down left"}
MOVES["TaxiEnv"] = "south north east west pickup dropoff"


def read_table(env: Any, obeys_masks: bool) -> TransitionTable | None:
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
    rows = [
        (state, action, after, chance, reward, ends)
        for state in range(both[0].n)
        for action in range(both[1].n)
        if not (obeys_masks and name == "TaxiEnv") or env.action_mask(state)[action]
        for chance, after, reward, ends in env.P[state][action]
    ]
    # A state that is only ever entered at an episode's end may have rows that nothing follows.
    starts = env.initial_state_distrib
    terminal = {row[2] for row in rows if row[5]} - {*starts.nonzero()[0]}
    terminal -= {row[2] for row in rows if not row[5] and row[0] not in terminal}
    grid = (
        (env.nrow, env.ncol) if name == "FrozenLakeEnv" else env.shape if name == "CliffWalkingEnv" else None
    )
    return TransitionTable.from_columns(
        list(zip(*(row for row in rows if row[0] not in terminal), strict=True)),
        int(both[1].n),
        starts,
        time_limit=limit,
        action_names=MOVES[name].split() if name in MOVES else None,
        grid=grid,
    )
