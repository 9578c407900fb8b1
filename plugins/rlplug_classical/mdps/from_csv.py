"""A user's own decision process."""

import re
import sys
from array import array
from typing import Any

import numpy as np

from rlplug import TransitionTable, UserError
from rlplug_classical.spreadsheets import number, read_rows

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
                raise UserError(f"{where}: a {self.kind} has no name", KEY)
            if (other := self.folded.setdefault(name.casefold(), name)) != name:
                raise UserError(
                    f"{where}: the {self.kind}s {other!r} and {name!r} differ only in letter case", KEY
                )
            self[name] = len(self)
        return self[name]


def read_table(path: str) -> TransitionTable:
    rows = read_rows(path, KEY)
    where, header = next(rows)
    titles = [re.sub(r"[\s_-]+", "", title.lower()) for title in header]
    if any(titles.count(column.replace("_", "")) != 1 for column in COLUMNS):
        raise UserError(
            f"{where}: should name the columns {', '.join(COLUMNS)} once each, and has {header}", KEY
        )
    places = [titles.index(column.replace("_", "")) for column in COLUMNS]
    states, actions = Names("state"), Names("action")
    columns: list[Any] = [array(code) for code in "iiidd"]
    for where, cells in rows:
        state, action, after, chance, reward = (cells[place] for place in places)
        columns[0].append(states.add(state, where))
        columns[1].append(actions.add(action, where))
        columns[2].append(states.add(after, where))
        columns[3].append(probability := number(chance, "the probability", where, KEY))
        columns[4].append(number(reward, "the reward", where, KEY))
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
        print(f"{path}: these states have no actions, and so end an episode: {listed}", file=sys.stderr)
    return table
