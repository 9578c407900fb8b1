"""The defaults that follow the task."""

from collections.abc import Mapping
from inspect import get_annotations
from typing import Any

from rlplug.contracts.settings import Settings, Task


def suited_tables(plugin: Any, task: Task) -> dict[str, dict[str, Any]]:
    """What a variant has chosen for itself, as a field that it declares again or in its record, stands."""
    *heirs, author = _up_to_suited_defaults(plugin.settings)
    chosen = {f"algorithm.{key}" for heir in heirs for key in get_annotations(heir)}
    if str(plugin.implementation).partition(".")[0] != author.__module__.partition(".")[0]:
        chosen |= {
            f"{table}.{key}" for table, keys in vars(plugin).get("defaults", {}).items() for key in keys
        }
    declared = dict.fromkeys(chosen) | {
        f"algorithm.{key}": it.default
        for key, it in plugin.settings.model_fields.items()
        if f"algorithm.{key}" in chosen
    }
    tables: dict[str, dict[str, Any]] = {}
    for key, value in plugin.settings.suited_defaults(
        task._replace(given=declared | dict(task.given))
    ).items():
        table, _, name = key.partition(".")
        if key not in chosen:
            tables.setdefault(table, {})[name] = value
    return tables


def _up_to_suited_defaults(model: type[Settings]) -> list[type]:
    count = next(index for index, it in enumerate(model.__mro__, 1) if "suited_defaults" in vars(it))
    return list(model.__mro__[:count])


def without(tables: Mapping[str, Any], taken: Mapping[str, Any]) -> dict[str, Any]:
    return {
        table: {key: it for key, it in keys.items() if key not in taken.get(table, ())}
        for table, keys in tables.items()
    }
