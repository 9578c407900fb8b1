"""`rlplug check --conformance NAME`."""

from pathlib import Path
from typing import Any

from rlplug import testing
from rlplug.plugins.registry import installed
from rlplug.system.errors import TrainingError, UserError, suggest


def check_by_name(name: str, overrides: dict[str, Any], files: list[Path]) -> None:
    """`name` is that of a plugin, or else the id of an environment."""
    registry = installed().including(files)
    plugins = [entry.plugin for entry in registry.entries if hasattr(testing, f"check_{entry.plugin.kind}")]
    chosen = [plugin for plugin in plugins if plugin.name.lower() == name.lower()]
    if not chosen:
        advice = suggest(name, (plugin.name for plugin in plugins), listed=0)
        if advice and ":" not in name:
            raise UserError(f"No plugin is named {name!r}. {advice}")
        chosen = [registry.best("environment", lambda plugin: plugin.suits(name), repr(name)).plugin]
        overrides = {"env.id": name} | overrides
    for plugin in chosen:
        try:
            getattr(testing, f"check_{plugin.kind}")(plugin.name, overrides, files)
        except testing.NonConforming as fault:
            raise TrainingError(str(fault)) from None
        print(f"The {plugin.kind} {name} conforms.")
