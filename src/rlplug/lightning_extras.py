"""Finds the Lightning callbacks and loggers that a recipe names."""

import inspect
from functools import partial
from importlib import import_module
from typing import Any

from rlplug.errors import UserError, suggest
from rlplug.machine import import_named
from rlplug.recipe.tables import TrainerSettings
from rlplug.sharing import with_variables

KINDS = {"callbacks": ("callbacks", "Callback"), "logger": ("loggers", "Logger")}


def find_extras(settings: TrainerSettings, key: str) -> list[partial[Any]]:
    """The classes under `trainer.KEY`, each with its arguments."""
    found = []
    for table in settings.extras(key):
        name, library = table.pop("name"), import_module(f"lightning.pytorch.{KINDS[key][0]}")
        own = {it.lower(): it for it in library.__all__}
        if "." not in name and ":" not in name and name.lower() not in own:
            raise UserError(f"Lightning has no {name!r}. {suggest(name, library.__all__, listed=40)}")
        try:
            kind = getattr(library, own[name.lower()]) if name.lower() in own else import_named(name)
            if not issubclass(kind, getattr(library, KINDS[key][1])):
                raise TypeError(f"it is no {KINDS[key][1]} of lightning.pytorch")
            inspect.signature(kind).bind(**table)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{name}: {error}") from error
        found.append(partial(kind, **with_variables(table, f"trainer.{key}")))
    return found


def build_extras(settings: TrainerSettings, key: str) -> list[Any]:
    built = []
    for make in find_extras(settings, key):
        try:
            built.append(make())
        except Exception as error:
            cause = f"{make.func.__name__} raised {type(error).__name__}: {error}"
            raise UserError(cause, f"trainer.{key}") from error
    return built
