"""Policies that a recipe gives."""

import numpy as np

from rlplug import Array, TransitionTable, UserError, as_text
from rlplug_classical.features import States
from rlplug_classical.settings import Policy
from rlplug_classical.spreadsheets import number, read_rows


def action_names(table: TransitionTable | None, count: int) -> list[str]:
    return list(table.action_names) if table and table.action_names else list(map(str, range(count)))


def read_policy(
    given: Policy, key: str, states: States | None, actions: int, table: TransitionTable | None
) -> Array:
    """[states, actions] or, if it is the same everywhere and there is no table, [1, actions]."""
    if isinstance(given, list):
        if len(given) != actions or abs(sum(given) - 1) > 1e-5:
            raise UserError(f"should have {actions} probabilities that sum to 1, not {given}", key)
        policy = np.array([given], np.float64)
    elif given.lower() == "uniform":
        policy = np.ones((1, actions))
    elif states is None or not given.lower().endswith(".csv"):
        raise UserError(
            'should be "uniform", a list of probabilities or, for discrete states, a .csv file', key
        )
    else:
        policy = _read_file(given, key, states.names(table), action_names(table, actions), table)
    if table is not None:
        policy = policy * table.allowed
        if len(stuck := np.flatnonzero(~table.is_terminal & ~policy.any(1))):
            assert states is not None
            raise UserError(f"has no allowed action for state {states.names(table)[stuck[0]]!r}", key)
    return policy / np.maximum(policy.sum(1, keepdims=True), 1e-300)


def _read_file(
    path: str, key: str, states: list[str], actions: list[str], table: TransitionTable | None
) -> Array:
    """It has a column "state", and either "action" or one "p(NAME)" for each action."""
    numbers = [
        {as_text(name).casefold(): index for index, name in enumerate(names)} for names in (states, actions)
    ]

    def find(kind: int, name: str, where: str) -> int:
        if (index := numbers[kind].get(as_text(name).casefold())) is None:
            raise UserError(f"{where}: no {('state', 'action')[kind]} is named {name!r}", key)
        return index

    rows, policy = read_rows(path, key), np.zeros((len(states), len(actions)))
    where, header = next(rows)
    titles = [title.casefold() for title in header]
    shares = {
        place: find(1, title[2:-1], where) for place, title in enumerate(titles) if title.startswith("p(")
    }
    if "state" not in titles or not (shares or "action" in titles):
        raise UserError(f"{where}: should name the columns state and action, and has {header}", key)
    for where, cells in rows:
        own = policy[find(0, cells[titles.index("state")], where)]
        if own.any():
            raise UserError(f"{where}: this state has an earlier row", key)
        for place, action in shares.items():
            own[action] = number(cells[place] or "0", "a probability", where, key)
        if not shares:
            own[find(1, cells[titles.index("action")], where)] = 1
        if own.any() and (abs(own.sum() - 1) > 1e-5 or own.min() < 0):
            raise UserError(f"{where}: the probabilities should be at least 0 and sum to 1", key)
    policy[~policy.any(1)] = table is None  # with a table, a state that was left out is found out
    return policy
