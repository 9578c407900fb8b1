"""Finds out which columns of a log hold what."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from rlplug import HashedText, UserError, suggest
from rlplug_data import LogSettings
from rlplug_data.tables import plain

USUAL = {
    "episode": ("episode", "episode_id", "ep", "trajectory", "trajectory_id"),
    "step": ("step", "t", "time_step", "timestep", "time", "timestamp"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "termination", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncation", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
}
PREFIXES = {
    "observation": ("obs", "observation", "observations", "state", "s"),
    "action": ("action", "actions", "act", "a"),
}
Leaves = Sequence[tuple[tuple[Any, ...], Any]]
ByPart = dict[tuple[Any, ...], list[str]]


def is_header(settings: LogSettings, names: list[str]) -> bool:
    known = {*map(plain, _flat(settings.action)), *USUAL["reward"], *USUAL["episode"]}
    return len(names) > 1 and any(it in known or re.fullmatch(r"actions?(_.+)?", it) for it in names)


class Columns:
    """Without the leaves of the spaces, the observation and the action are each one vector."""

    def __init__(
        self, settings: LogSettings, header: list[str], observations: Leaves | None, actions: Leaves | None
    ) -> None:
        self._settings, self._header = settings, header
        self.single: dict[str, str] = {}
        for role, usual in USUAL.items():
            given = getattr(settings, role, None)
            if found := self._known(given, role) if given else [it for it in usual if it in header]:
                self.single[role] = found[0]
        self._part_done_from_cut()
        self.actions = self._by_part("action", actions)
        self.observations = self._by_part("observation", observations)
        self.next_observations = self._following(observations)

    @property
    def all(self) -> list[str]:
        tables = self.actions, self.observations, self.next_observations
        return list(
            dict.fromkeys(
                [*self.single.values(), *(it for table in tables for own in table.values() for it in own)]
            )
        )

    def _part_done_from_cut(self) -> None:
        single = self.single
        if "done" in single and not single.keys() & {"terminated", "truncated"}:
            raise UserError(
                f'its column "{single["done"]}" does not tell a real end from a time limit. Say which it is, '
                f'with data.terminated = "{single["done"]}" or data.truncated = "{single["done"]}".',
                "data.path",
            )

    def _by_part(self, role: str, leaves: Leaves | None, given: Any = None, key: str = "") -> ByPart:
        given, key = given or getattr(self._settings, role), key or role
        if leaves is None and isinstance(given, Mapping):
            return {(name,): self._known(own, key) for name, own in given.items()}
        if leaves is None:
            return {(): self._known(given, key) if given else self._whole(role)}
        sizes = {path: prod(leaf.shape) if not isinstance(leaf, HashedText) else 1 for path, leaf in leaves}
        if isinstance(given, Mapping):
            found = {path: self._known(given.get(".".join(map(str, path)), []), key) for path in sizes}
        elif given or not all((found := {path: self._of_part(role, path) for path in sizes}).values()):
            names = iter(whole := self._known(given, key) if given else self._whole(role))
            if len(whole) != sum(sizes.values()):
                raise UserError(
                    f"has the columns {whole}, and the {role} has {sum(sizes.values())} numbers",
                    f"data.{key}",
                )
            found = {path: [next(names) for _ in range(size)] for path, size in sizes.items()}
        for path, size in sizes.items():
            if len(found[path]) != size:
                raise UserError(
                    f"has the columns {found[path]} for {'.'.join(map(str, path))!r}, of {size} numbers",
                    f"data.{key}",
                )
        return found

    def _of_part(self, role: str, path: tuple[Any, ...]) -> list[str]:
        name = plain("_".join(map(str, path)))
        stems = [name, *(f"{prefix}_{name}" for prefix in PREFIXES[role])] if path else []
        return next(filter(None, map(self._numbered, stems)), [])

    def _whole(self, role: str) -> list[str]:
        """Numbered columns, or else those that begin alike, or else all that hold nothing else."""
        found = next(filter(None, map(self._numbered, PREFIXES[role])), [])
        found = found or [
            it for it in self._header if it.startswith(tuple(f"{own}_" for own in PREFIXES[role][:3]))
        ]
        if not found and role == "observation":
            taken = {*self.single.values(), *(it for own in self.actions.values() for it in own)}
            found = [
                it
                for it in self._header
                if it and it not in taken and not it.startswith(("next_", "unnamed"))
            ]
        if not found:
            raise UserError(
                f"should name its columns. The log has {', '.join(self._header[:40])}.", f"data.{role}"
            )
        return found

    def _numbered(self, stem: str) -> list[str]:
        found = [it for it in self._header if re.fullmatch(rf"{re.escape(stem)}(_\d+)*", it)]
        return sorted(found, key=lambda it: list(map(int, re.findall(r"\d+", it[len(stem) :]))))

    def _following(self, leaves: Leaves | None) -> ByPart:
        if given := self._settings.next_observation:
            return self._by_part("observation", leaves, given, "next_observation")
        found = {path: [f"next_{it}" for it in own] for path, own in self.observations.items()}
        return found if {it for own in found.values() for it in own} <= {*self._header} else {}

    def _known(self, names: Any, key: str) -> list[str]:
        """A name also stands for its numbered columns."""
        found = []
        for name in _flat(names):
            if not (own := [plain(name)] if plain(name) in self._header else self._numbered(plain(name))):
                raise UserError(
                    f"the log has no column {name!r}. {suggest(plain(name), self._header, listed=40)}",
                    f"data.{key}",
                )
            found += own
        return found


def _flat(names: Any) -> list[str]:
    if isinstance(names, Mapping):
        return [it for own in names.values() for it in _flat(own)]
    return [names] if isinstance(names, str) else list(names or ())
