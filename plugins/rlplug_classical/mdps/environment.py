import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from gymnasium import spaces as gym
from pydantic import ValidationError, validate_call

from rlplug import (
    Array,
    Arrays,
    EnvironmentSource,
    Spaces,
    Step,
    TransitionTable,
    UserError,
    VectorEnv,
    suggest,
)
from rlplug.kit import generator
from rlplug_classical.drawing import Model, draw_row, draw_start
from rlplug_classical.mdps.from_csv import read_table, renumbered
from rlplug_classical.mdps.textbook import TASKS
from rlplug_classical.settings import MdpSettings
from rlplug_classical.spreadsheets import folded

MOST_ONE_HOT = 10_000
_in_use: WeakValueDictionary[Any, TransitionTable] = WeakValueDictionary()


class MdpSource(EnvironmentSource):
    def __init__(self, settings: MdpSettings) -> None:
        super().__init__(settings)
        path = Path(settings.id).expanduser()
        stamp = (
            (path.resolve(), path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else settings.id
        )
        self._key = key = stamp, repr(settings.kwargs)
        # Training and evaluation share one, since a table can take much of the memory.
        self._whole = _in_use[key] = _in_use.get(key) or _build(settings)
        self._use(self._whole)

    def follow_spaces(self, spaces: Spaces) -> None:
        """A file's rows may have been sorted since the run began. Other names are left to be refused."""
        whole, states, actions = self._whole, spaces.state_names or (), spaces.action_names or ()
        if states and ({*states}, {*actions}) == (
            {*(whole.state_names or ())},
            {*(whole.action_names or ())},
        ):
            key = self._key, hash((*states, *actions))
            self._use(_in_use.get(key) or _in_use.setdefault(key, renumbered(whole, states, actions)))

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        env = TableEnv(self.table, num_envs)
        if self.settings.id.lower().endswith(".csv"):
            env.spaces.state_names, env.spaces.action_names = self.table.state_names, self.table.action_names
        return env

    def _use(self, table: TransitionTable) -> None:
        start, self._shared = self.settings.start, table
        starts = table.starts if start is None else _starts(table, start)
        self.table = replace(table, starts=starts, time_limit=self.settings.max_episode_steps)

    def model(self) -> TransitionTable:
        return self.table


def _build(settings: MdpSettings) -> TransitionTable:
    name = settings.id.lower().replace("_", "-")
    if name.endswith(".csv"):
        if settings.kwargs:
            raise UserError("are for the textbook tasks, and not for a file", "env.kwargs")
        return read_table(settings.id)
    if name not in TASKS:
        raise UserError(f"No textbook task is named {settings.id!r}. {suggest(name, TASKS)}")
    try:
        return validate_call(TASKS[name])(**settings.kwargs)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{problem['loc'][0]}: {problem['msg']}", "env.kwargs") from None
    except ValueError as error:
        raise UserError(str(error), "env.kwargs") from None


def _starts(table: TransitionTable, names: Any) -> Array:
    known = {
        folded(name): state for state, name in enumerate(table.state_names or map(str, range(table.states)))
    }
    starts, is_terminal = np.zeros(table.states), table.is_terminal
    for name in map(str, names if isinstance(names, list) else [names]):
        if (state := known.get(folded(name))) is None:
            raise UserError(f"no state is named {name!r}. {suggest(name, list(known)[:1000])}", "env.start")
        if is_terminal[state]:
            raise UserError(f"{name!r} is terminal", "env.start")
        starts[state] = 1
    if not starts.any():
        raise UserError("should name at least one state", "env.start")
    return starts / starts.sum()


class TableEnv(VectorEnv):
    """Shows the state's number: as a `Discrete` or, where a one-hot vector would be too long, in a `Box`."""

    def __init__(self, table: TransitionTable, num_envs: int) -> None:
        allowed = table.allowed
        is_small, going_on = table.states <= MOST_ONE_HOT, allowed.any(1)
        space = gym.Discrete(table.states) if is_small else gym.Box(0, table.states - 1, (), np.int64)
        masked = not allowed[going_on].all()
        super().__init__(Spaces(space, gym.Discrete(table.actions), masked=masked), num_envs)
        allowed[~going_on] = True
        self.allowed, self.model, self.limit = allowed, Model.of(table), table.time_limit
        self.random = generator(0)

    def reset_arrays(self, seed: int | None) -> Arrays:
        self.random = self.random if seed is None else generator(seed)
        self.states = [draw_start(self.model, self.random) for _ in range(self.num_envs)]
        self.ages = [0] * self.num_envs
        return self._shown(self.states)

    def step_arrays(self, actions: Array) -> Step:
        model, rows, final = self.model, [], {}
        for index, action in enumerate(actions.tolist()):
            if not self.allowed[self.states[index], action]:
                raise ValueError(f"Action {action} is not allowed in state {self.states[index]}")
            rows.append(row := draw_row(model, self.states[index], action, self.random))
            self.states[index] = int(model.next_states[row])
            self.ages[index] += 1
        terminated, truncated = model.ends[rows], np.equal(self.ages, self.limit or 0)
        for index in (terminated | truncated).nonzero()[0].tolist():
            final[index] = {key: array[0] for key, array in self._shown([self.states[index]]).items()}
            self.states[index], self.ages[index] = draw_start(model, self.random), 0
        self.tally(model.rewards[rows], final)
        return Step(self._shown(self.states), model.rewards[rows], terminated, truncated, final)

    def save_simulators(self) -> bytes:
        return json.dumps([self.states, self.ages, self.random.tolist()]).encode()

    def load_simulators(self, saved: bytes) -> bool:
        self.states, self.ages, self.random[:] = json.loads(saved)
        return True

    def _shown(self, states: list[int]) -> Arrays:
        return self.spaces.encode(states) | (
            {"action_mask": self.allowed[states]} if self.spaces.masked else {}
        )
