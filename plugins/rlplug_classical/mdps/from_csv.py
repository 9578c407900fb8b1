"""A user's own decision process."""

import re
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlplug import Spreadsheet, TransitionTable, UserError, notice

KEY = "env.id"
COLUMNS = ("state", "action", "next_state", "probability", "reward")
MAX_PAIRS = 100_000_000


class Names(dict[str, int]):
    """Numbers names in the order that they first appear."""

    def __init__(self, kind: str) -> None:
        self.kind, self.folded = kind, dict[str, str]()

    def add(self, name: str, where: str) -> int:
        if name not in self:
            if not name:
                raise UserError(f"{where}: the {self.kind} has no name", KEY)
            if (other := self.folded.setdefault(name.casefold(), name)) != name:
                raise UserError(
                    f"{where}: the {self.kind}s {other!r} and {name!r} differ only in letter case", KEY
                )
            self[name] = len(self)
        return self[name]


def _titles(header: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "", title.lower()) for title in header]


def renumbered(table: TransitionTable, states: Sequence[str], actions: Sequence[str]) -> TransitionTable:
    """The same process with its names in this order, and with nothing left of the order of its rows."""

    def new_numbers(old: Any, new: Sequence[str]) -> Any:
        places = {name: index for index, name in enumerate(new)}
        return np.array([places[name] for name in old])

    to_state, to_action = new_numbers(table.state_names, states), new_numbers(table.action_names, actions)
    state, action = np.divmod(np.arange(len(table.offsets) - 1).repeat(np.diff(table.offsets)), table.actions)
    columns = [to_state[state], to_action[action], to_state[table.next_states], table.probabilities]
    columns += [table.rewards, table.ends]
    order = np.lexsort(columns[::-1])
    first, names = np.arange(table.states) == 0, {"state_names": states, "action_names": actions}
    return TransitionTable.from_columns([it[order] for it in columns], table.actions, first, **names)


def read_table(path: str) -> TransitionTable:
    sheet = Spreadsheet(path, lambda cells: {"state", "action"} <= {*_titles(cells)}, KEY)
    where, header, titles = sheet.where, sheet.header, _titles(sheet.header)
    if any(titles.count(column.replace("_", "")) != 1 for column in COLUMNS):
        raise UserError(
            f"{where}: should name the columns {', '.join(COLUMNS)} once each, and has {header}", KEY
        )
    places = [titles.index(column.replace("_", "")) for column in COLUMNS]
    states, actions = Names("state"), Names("action")
    columns: list[Any] = [array(code) for code in "iiidd"]
    for where, cells in sheet:
        state, action, after, chance, reward = (cells[place] for place in places)
        columns[0].append(states.add(state, where))
        columns[1].append(actions.add(action, where))
        columns[2].append(states.add(after, where))
        columns[3].append(probability := sheet.number(chance, "the probability", where))
        columns[4].append(sheet.number(reward, "the reward", where))
        if not 0 <= probability <= 1:
            raise UserError(f"{where}: the probability should be from 0 to 1, not {chance}", KEY)
    if not states:
        raise UserError(f"{path} has no transitions", KEY)
    if len(states) * len(actions) > MAX_PAIRS:
        raise UserError(
            f"{path}: its states times its actions are over {MAX_PAIRS:,}. Reuse action names.", KEY
        )
    names = {"state_names": list(states), "action_names": list(actions)}
    ends, first = np.zeros(len(columns[0]), bool), np.arange(len(states)) == 0
    try:
        table = TransitionTable.from_columns([*columns, ends], len(actions), first, **names)
    except UserError as error:
        raise UserError(f"{path}: {error}. A third can be written as 1/3.", KEY) from None
    # A misspelt next state would be one of these.
    if terminal := [names["state_names"][state] for state in table.is_terminal.nonzero()[0][:11]]:
        listed = ", ".join(map(repr, terminal[:10])) + ", ..." * (len(terminal) > 10)
        notice(f"{path}: these states have no actions, and so end an episode: {listed}")
    return table
