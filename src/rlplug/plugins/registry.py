"""Finds the installed plugins through the `rlplug` entry points."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from rlplug.contracts.settings import Settings
from rlplug.plugins.hooks import API_VERSION, Hooks
from rlplug.plugins.records import RECORDS, Plugin
from rlplug.system.errors import UserError, suggest

PluginSource = Plugin | ModuleType | str | os.PathLike[str]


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
    recipe_folders: list[tuple[Path, str]] = field(default_factory=list)
    """Each with its package."""
    given: list[PluginSource] = field(default_factory=list)
    """What the user passed besides the installed plugins. A file is here as its absolute path."""

    def including(self, sources: Iterable[PluginSource]) -> "Registry":
        """A registry with these records, modules or files too."""
        registry = Registry(*map(list, vars(self).values()))  # type: ignore[arg-type]
        for source in [sources] if isinstance(sources, str | os.PathLike | Plugin) else sources:
            given = Path(source).expanduser().resolve() if isinstance(source, str | os.PathLike) else source
            if given in registry.given:
                continue
            registry.given.append(given)
            if isinstance(given, Plugin):
                registry.entries.append(Entry(given, "(given)", ""))
                continue
            before, name = len(registry.entries), given.name if isinstance(given, Path) else "(given)"
            try:
                registry.add(_import_file(given) if isinstance(given, Path) else given, name, "")
            except Exception as error:
                frames = [it for it in traceback.extract_tb(error.__traceback__) if it.filename == str(given)]
                where = f"{source}, line {frames[-1].lineno}" if frames else source
                raise UserError(f"{where}: failed to load: {_cause(error)}") from error
            if len(registry.entries) == before:
                raise UserError(f"{source} registers no plugin. Mark its hooks with `rlplug.hookimpl`.")
        return registry

    def add(self, hooks: object, package: str, version: str) -> None:
        """Registers everything that one module's hooks return or, if one of them raises, nothing."""
        if (written_for := getattr(hooks, "RLPLUG_API", 1)) != API_VERSION:
            is_newer = isinstance(written_for, int) and written_for > API_VERSION
            raise UserError(
                f"it was written for version {written_for!r} of the plugin API, and this rlplug has version "
                f"{API_VERSION}. Upgrade {'rlplug' if is_newer else package}."
            )
        # A manager for each module ties every record, and every failure, to its package.
        manager = pluggy.PluginManager("rlplug")
        manager.add_hookspecs(Hooks)
        manager.register(hooks)
        manager.check_pending()
        found = []
        for record in RECORDS:
            hook = f"rlplug_{record.kind}s".replace("ys", "ies")
            for plugins in getattr(manager.hook, hook)():
                for plugin in plugins:
                    if not isinstance(plugin, record):
                        raise TypeError(f"{hook} must give {record.__name__} records, not {plugin!r}")
                    found.append(Entry(plugin, package, version))
        self.recipe_folders += [(Path(it), package) for own in manager.hook.rlplug_recipes() for it in own]
        self.entries += found

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.plugin.kind == kind]

    def compilers(self, mode: str) -> list[Any] | None:
        """Those to ask under a value of `run.compile`, in order. None if nothing is to be recorded."""
        plugins: list[Any] = [entry.plugin for entry in self.of_kind("compiler")]
        suited = (it for it in plugins if mode in it.modes and it.is_available())
        return None if mode in ("off", "auto") else sorted(suited, key=lambda it: -it.priority)

    def command_tables(self) -> dict[str, type[Settings]]:
        """A command that has settings owns the table of its name, which a run passes over."""
        commands = (entry.plugin for entry in self.of_kind("command"))
        return {plugin.name: plugin.settings for plugin in commands if plugin.settings.model_fields}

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


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def _import_file(path: Path) -> ModuleType:
    """By its name, from a folder on the path, so that workers and ranks can import it too."""
    if not path.is_file() or path.suffix != ".py":
        raise FileNotFoundError("there is no such Python file")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if spec is None or Path(spec.origin or "").resolve() != path:
        raise ImportError(
            f"Python cannot import it as {path.stem!r}, which is taken or has a dot. Rename the file"
        )
    return importlib.import_module(path.stem)


@cache
def installed() -> Registry:
    """Every plugin that an installed package declares. One that fails to load stops no other."""
    registry = Registry()
    for point in entry_points(group="rlplug"):
        assert point.dist is not None
        try:
            registry.add(point.load(), point.dist.name, point.dist.version)
        except (Exception, SystemExit) as error:
            registry.broken.append(Broken(point.name, point.dist.name, _cause(error)))
    return registry
