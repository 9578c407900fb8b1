"""Finds the installed plugins through the `rlplug` entry points."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

from rlplug.errors import UserError, suggest
from rlplug.plugin import RECORDS, Hooks, Plugin


@dataclass(frozen=True)
class Entry:
    """A plugin and the package that it came from."""

    plugin: Plugin
    package: str
    version: str


@dataclass(frozen=True)
class Broken:
    """An entry point that could not be loaded."""

    entry_point: str
    package: str
    error: str

    def __str__(self) -> str:
        return f"The plugin {self.entry_point!r} of package {self.package} failed to load: {self.error}"


@dataclass
class Registry:
    entries: list[Entry] = field(default_factory=list)
    broken: list[Broken] = field(default_factory=list)

    def add(self, hooks: object, package: str, version: str) -> None:
        """Registers everything that one module's hooks return or, if one of them raises, nothing."""
        # A manager for each module ties every record, and every failure, to its package.
        manager = pluggy.PluginManager("rlplug")
        manager.add_hookspecs(Hooks)
        manager.register(hooks)
        manager.check_pending()
        found = []
        for record in RECORDS:
            hook = f"rlplug_{record.kind}s"
            for plugins in getattr(manager.hook, hook)():
                for plugin in plugins:
                    if not isinstance(plugin, record):
                        raise TypeError(f"{hook} must give {record.__name__} records, not {plugin!r}")
                    found.append(Entry(plugin, package, version))
        self.entries += found

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.plugin.kind == kind]

    def find(self, kind: str, name: str) -> Entry:
        """The one plugin of this kind and name."""
        entries = self.of_kind(kind)
        matches = [entry for entry in entries if entry.plugin.name.lower() == name.lower()]
        if len(matches) > 1:
            packages = " and ".join(sorted(entry.package for entry in matches))
            raise UserError(f"The {kind} {name!r} is claimed by the packages {packages}. Uninstall one.")
        if not matches:
            advice = suggest(name, (entry.plugin.name for entry in entries))
            message = f"No {kind} is named {name!r}. {advice} `rlplug plugins` lists what is installed."
            raise UserError("\n".join([message, *map(str, self.broken)]))
        return matches[0]

    def best(self, kind: str, score: Callable[[Any], int], subject: str) -> Entry:
        """The one plugin of this kind with the highest score above 0."""
        scores = {entry.plugin.name: score(entry.plugin) for entry in self.of_kind(kind)}
        top = max([1, *scores.values()])
        names = sorted(name for name in scores if scores[name] == top)
        if len(names) != 1:
            which = f"The {kind} plugins {' and '.join(names)} each suit" if names else f"No {kind} suits"
            raise UserError(f"{which} {subject}. Name one; `rlplug plugins` lists them.")
        return self.find(kind, names[0])


@cache
def installed() -> Registry:
    """Every plugin that an installed package declares. One that fails to load stops no other."""
    registry = Registry()
    for point in entry_points(group="rlplug"):
        assert point.dist is not None
        try:
            registry.add(point.load(), point.dist.name, point.dist.version)
        except (Exception, SystemExit) as error:
            registry.broken.append(Broken(point.name, point.dist.name, f"{type(error).__name__}: {error}"))
    return registry
