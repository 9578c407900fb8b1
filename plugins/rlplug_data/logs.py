"""Puts the rows of a log in order, and parts them into episodes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug import Array, DataSource, Experience, HashedText, Spaces, UserError
from rlplug_data import LogSettings
from rlplug_data.columns import ByPart, Columns, is_header
from rlplug_data.episodes import KEY, Episodes, Parts, encode
from rlplug_data.tables import Table

MOST_CHOICES = 32
_latest: dict[Any, tuple[dict[str, Array], Array]] = {}
"""A run checks its log before it trains on it, and need not parse it twice."""


class LogSource(DataSource):
    settings: LogSettings

    def spaces(self) -> Spaces:
        episodes = self._episodes(None)
        seen = {
            path: gym.Box(-np.inf, np.inf, it.shape[1:], np.float64)
            for path, it in episodes.observations.items()
        }
        acts = {path: self._action_space(it) for path, it in episodes.actions.items()}
        both = (
            it[()] if () in it else gym.Dict([(path[0], own) for path, own in it.items()])
            for it in (seen, acts)
        )
        return Spaces(*both)  # type: ignore[arg-type]

    def read(self, spaces: Spaces) -> Experience:
        if spaces.sets:
            raise UserError("cannot hold the sets that the observation has", KEY)
        return encode(self._episodes(spaces), spaces)

    def _action_space(self, actions: Array) -> Any:
        kind, low, high = self.settings.actions, np.nanmin(actions, 0), np.nanmax(actions, 0)
        if isinstance(kind, list):
            return gym.Discrete(len(kind))
        is_few = bool((actions == actions.round()).all() and (high - low < MOST_CHOICES).all())
        if kind == "continuous" or (kind is None and not is_few):
            return gym.Box(low, high, dtype=np.float64)
        counts, starts = (high - low + 1).astype(np.int64), low.astype(np.int64)
        return (
            gym.Discrete(counts[0], start=starts[0])
            if len(low) == 1
            else gym.MultiDiscrete(counts, start=starts)
        )

    def _episodes(self, spaces: Spaces | None) -> Episodes:
        settings = self.settings
        table = Table(settings.path, partial(is_header, settings))
        leaves = (spaces.leaves, [it[:2] for it in spaces.actions.parts]) if spaces else (None, None)
        columns = Columns(settings, table.header, *leaves)
        labels = [columns.single[it] for it in ("episode", "step") if it in columns.single]
        labels += columns.actions[()] if isinstance(settings.actions, list) and () in columns.actions else []
        for path, leaf in spaces.leaves if spaces else ():
            labels += (
                columns.observations[path] + columns.next_observations.get(path, [])
                if isinstance(leaf, HashedText)
                else []
            )
        stamp = Path(settings.path).expanduser().stat()
        request = stamp.st_ino, stamp.st_mtime_ns, stamp.st_size, frozenset(columns.all), frozenset(labels)
        if request not in _latest:
            _latest.clear()
            _latest[request] = table.read(columns.all, labels)
        return _Log(settings, columns, *_latest[request]).episodes()


class _Log:
    def __init__(
        self, settings: LogSettings, columns: Columns, values: dict[str, Array], rows: Array
    ) -> None:
        self.settings, self.columns, self.values, self.rows = settings, columns, values, rows
        self.order, self._counts_steps = np.arange(len(rows)), False
        keys = {role: self._key(role) for role in ("step", "episode") if role in columns.single}
        self.has_ids = "episode" in keys
        # Without ids, steps that begin anew mark the episodes, and the file's order has to hold.
        if self.has_ids or ("step" in keys and len(np.unique(keys["step"])) == len(rows)):
            self.order = np.lexsort(list(keys.values()))
        self.keys = {role: it[self.order] for role, it in keys.items()}

    def episodes(self) -> Episodes:
        columns, count = self.columns, len(self.order)
        observations, actions = self._parts(columns.observations), self._parts(columns.actions)
        after = self._parts(columns.next_observations)
        has_action = ~np.all([np.isnan(it).all(1) for it in actions.values()], 0)
        terminated, ends = self._ends(has_action, observations, after)
        # A row without an action only shows where its episode has come to.
        is_shown_next = ~ends | terminated | bool(after)
        steps = np.flatnonzero(has_action & is_shown_next)
        is_last = ends[steps] | (np.diff(steps, append=-1) != 1)
        lasts = steps[is_last]
        lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
        finals = np.where(ends[lasts], lasts, np.minimum(lasts + 1, count - 1))
        places = np.insert(steps, lengths.cumsum(), finals)
        seen = {path: it[places] for path, it in observations.items()}
        for path, part in after.items():
            is_given = ~(terminated[lasts] & (part[lasts] != part[lasts]).reshape(len(lasts), -1).any(1))
            seen[path][(lengths.cumsum() + np.arange(len(lasts)))[is_given]] = part[lasts[is_given]]
        rewards = self._column("reward")[steps] if "reward" in columns.single else None
        return Episodes(
            seen,
            {path: it[steps] for path, it in actions.items()},
            rewards,
            lengths,
            terminated[finals] & (ends[lasts] | ~has_action[finals]),
            lambda index: self._place(places[index]),
            lambda index: self._place(steps[index]),
        )

    def _ends(self, has_action: Array, observations: Parts, after: Parts) -> tuple[Array, Array]:
        """Where an episode has really ended, and the rows that the next one does not follow from."""
        single, keys = self.columns.single, self.keys
        terminated, truncated, done = (self._flag(it) for it in ("terminated", "truncated", "done"))
        terminated = terminated if "terminated" in single else done & ~truncated
        flagged, breaks = terminated | truncated | done, np.zeros(len(has_action), bool)
        breaks[-1] = True
        if self.has_ids:
            breaks[:-1] = keys["episode"][1:] != keys["episode"][:-1]
        if "step" in keys:
            gaps = np.diff(keys["step"])
            self._refuse(
                self.has_ids and (gaps == 0) & ~breaks[:-1], "has the same episode and step as another row"
            )
            if not self.has_ids:
                breaks[:-1] |= gaps <= 0
        is_followed = np.append(~has_action[1:], False) & ~breaks
        if self.has_ids:
            self._refuse(flagged & ~breaks & ~is_followed, "ends its episode, which has further rows")
            self._refuse(~has_action & ~breaks, "has no action, and is not its episode's last row")
        terminated[1:] |= (terminated & is_followed)[:-1]
        terminated &= ~is_followed
        ends = breaks | (flagged & ~is_followed) | ~has_action
        if self._counts_steps and np.mean(np.append(gaps[~breaks[:-1]], 1) == 1) > 0.5:
            ends[:-1] |= gaps > 1  # rows are missing
        for path, part in after.items():
            ends[:-1] |= (
                (part[:-1] != observations[path][1:]).reshape(len(part) - 1, -1).any(1)
                if len(part) > 1
                else False
            )
        return terminated, ends

    def _key(self, role: str) -> Array:
        """Numbers in their own order, and anything else in that of its text."""
        labels = self.values[self.columns.single[role]]
        if labels.dtype.kind in "UO":
            labels = labels.astype(str)
            self._refuse(labels == "", f"has no {role}")
        try:
            numbers = labels.astype(np.float64) if labels.dtype.kind in "Ufb" else labels.astype(np.int64)
        except ValueError:
            if role == "step":
                return self._times(labels)
            return np.unique(labels, return_inverse=True)[1]
        self._refuse(numbers != numbers, f"has no {role}")
        if role == "step":
            self._counts_steps = labels.dtype.kind != "M"
        return (
            np.unique(labels, return_inverse=True)[1]
            if role == "episode" and abs(numbers).max() > 2**53
            else numbers
        )

    def _times(self, labels: Array) -> Array:
        try:
            return labels.astype("datetime64[us]").astype(np.int64)
        except ValueError as error:
            raise UserError(
                f"should hold numbers, or times such as 2030-01-31 14:00: {error}", "data.step"
            ) from None

    def _parts(self, columns: ByPart) -> Parts:
        parts = {}
        for path, names in columns.items():
            parts[path] = part = np.stack([self.values[it][self.order] for it in names], 1)
            if part.dtype.kind in "UO":
                is_action = columns is self.columns.actions
                parts[path] = self._numbered(part[:, 0]) if is_action else part[:, 0].astype(object)
        return parts

    def _numbered(self, names: Array) -> Array:
        numbers = {it.casefold(): float(at) for at, it in enumerate(self.settings.actions or ())} | {
            "": np.nan
        }
        known, inverse = np.unique(names.astype(str), return_inverse=True)
        actions = np.array([numbers.get(it.casefold(), -1) for it in known])[inverse]
        self._refuse(actions == -1, "has an action that is not among data.actions")
        return actions[:, None]

    def _column(self, role: str) -> Array:
        return self.values[self.columns.single[role]][self.order]

    def _flag(self, role: str) -> Array:
        if role not in self.columns.single:
            return np.zeros(len(self.order), bool)
        flags = np.nan_to_num(self._column(role))
        self._refuse((flags != 0) & (flags != 1), f"should have true or false as {self.columns.single[role]}")
        return flags == 1

    def _place(self, index: int) -> str:
        return f"{self.settings.path}, row {self.rows[self.order[index]]}"

    def _refuse(self, is_bad: Any, fault: str) -> None:
        if len(bad := np.flatnonzero(is_bad)):
            raise UserError(f"{self._place(bad[0])}: {fault}", KEY)
