"""The hooks that plugins implement."""

from collections.abc import Iterable
from pathlib import Path

import pluggy

from rlplug.plugins.records import (
    AddonPlugin,
    AdvisorPlugin,
    AlgorithmPlugin,
    BufferPlugin,
    CollectorPlugin,
    CommandPlugin,
    CompilerPlugin,
    DataPlugin,
    EnvironmentPlugin,
    MemoryPlugin,
    NetworkPlugin,
    RunnerPlugin,
)

API_VERSION = 1
"""A plugin's module states the version that it was written for as `RLPLUG_API`."""
hookimpl = pluggy.HookimplMarker("rlplug")
_hookspec = pluggy.HookspecMarker("rlplug")


class Hooks:
    """Hooks only register. Each returns or yields records of its own kind."""

    @_hookspec
    def rlplug_algorithms(self) -> Iterable[AlgorithmPlugin] | None: ...

    @_hookspec
    def rlplug_environments(self) -> Iterable[EnvironmentPlugin] | None: ...

    @_hookspec
    def rlplug_networks(self) -> Iterable[NetworkPlugin] | None: ...

    @_hookspec
    def rlplug_memories(self) -> Iterable[MemoryPlugin] | None: ...

    @_hookspec
    def rlplug_addons(self) -> Iterable[AddonPlugin] | None: ...

    @_hookspec
    def rlplug_collectors(self) -> Iterable[CollectorPlugin] | None: ...

    @_hookspec
    def rlplug_buffers(self) -> Iterable[BufferPlugin] | None: ...

    @_hookspec
    def rlplug_datasets(self) -> Iterable[DataPlugin] | None: ...

    @_hookspec
    def rlplug_runners(self) -> Iterable[RunnerPlugin] | None: ...

    @_hookspec
    def rlplug_compilers(self) -> Iterable[CompilerPlugin] | None: ...

    @_hookspec
    def rlplug_commands(self) -> Iterable[CommandPlugin] | None: ...

    @_hookspec
    def rlplug_advisors(self) -> Iterable[AdvisorPlugin] | None: ...

    @_hookspec
    def rlplug_recipes(self) -> Iterable[Path] | None:
        """Folders of recipes."""
