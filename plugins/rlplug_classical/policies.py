"""Policies that a recipe gives."""

import numpy as np

from rlplug import Array, Spreadsheet, TransitionTable, UserError
from rlplug_classical.features import States
from rlplug_classical.settings import Policy
from rlplug_classical.spreadsheets import folded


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
        assert states is not None
        is_uniform = isinstance(given, str) and given.lower() == "uniform"
        lacking = np.argwhere((policy > 0) & ~table.allowed & ~table.is_terminal[:, None])
        if len(lacking) and not is_uniform:
            state, action = states.names(table)[lacking[0][0]], action_names(table, actions)[lacking[0][1]]
            raise UserError(
                f"gives a chance to action {action!r} in state {state!r}, which does not have it", key
            )
        policy = policy * table.allowed
        if len(stuck := np.flatnonzero(~table.is_terminal & ~policy.any(1))):
            raise UserError(f"has no action for state {states.names(table)[stuck[0]]!r}", key)
    return policy / np.maximum(policy.sum(1, keepdims=True), 1e-300)


def _read_file(
    path: str, key: str, states: list[str], actions: list[str], table: TransitionTable | None
) -> Array:
    """It has a column "state", and "action" or one "p(NAME)" for each action, or both if they agree."""
    numbers = [{folded(name): index for index, name in enumerate(names)} for names in (states, actions)]

    def find(kind: int, name: str, where: str) -> int:
        if (index := numbers[kind].get(folded(name))) is None:
            raise UserError(f"{where}: no {('state', 'action')[kind]} is named {name!r}", key)
        return index

    sheet = Spreadsheet(path, lambda cells: len(cells) > 1 and "state" in map(str.lower, cells), key)
    policy, titles = np.zeros((len(states), len(actions))), [title.casefold() for title in sheet.header]
    shares = {
        place: find(1, title[2:-1], sheet.where)
        for place, title in enumerate(titles)
        if title.startswith("p(")
    }
    if "state" not in titles or not (shares or "action" in titles):
        raise UserError(
            f"{sheet.where}: should name the columns state and action, and has {sheet.header}", key
        )
    for where, cells in sheet:
        own = policy[find(0, cells[titles.index("state")], where)]
        if own.any():
            raise UserError(f"{where}: this state has an earlier row", key)
        for place, action in shares.items():
            own[action] = sheet.number(cells[place] or "0", "a probability", where)
        if chosen := cells[titles.index("action")] if "action" in titles else "":
            if not own.any():
                own[find(1, chosen, where)] = 1
            elif own[find(1, chosen, where)] < own.max():
                raise UserError(
                    f"{where}: the action is {chosen!r}, and the p(...) columns favour another. Delete the "
                    "columns that you did not mean, or empty them in this row.",
                    key,
                )
        if own.any() and (abs(own.sum() - 1) > 1e-5 or own.min() < 0):
            raise UserError(f"{where}: the probabilities should be at least 0 and sum to 1", key)
    policy[~policy.any(1)] = table is None  # with a table, a state that was left out is found out
    return policy
