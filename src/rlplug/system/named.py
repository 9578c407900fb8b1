"""Finds a class that a recipe names, alone or in a table with its arguments."""

import inspect
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from rlplug.system.errors import UserError, suggest
from rlplug.system.processes import import_named
from rlplug.system.secrets import with_variables


def as_table(named: str | Mapping[str, Any]) -> dict[str, Any]:
    return {"name": named} if isinstance(named, str) else dict(named)


class Maker(partial[Any]):
    """A class or a function with a recipe's arguments. What it raises is bad input."""

    key: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except Exception as error:
            raise UserError(
                f"{self.func.__name__} raised {type(error).__name__}: {error}", self.key
            ) from error

    def takes(self, argument: str) -> bool:
        """Whether it has this parameter, and the recipe has left it out."""
        # A metaclass, as TorchRL's samplers have, hides the constructor's signature.
        function = self.func.__init__ if isinstance(self.func, type) else self.func  # type: ignore[misc]
        return argument in inspect.signature(function).parameters and argument not in self.keywords


def find_named(named: str | Mapping[str, Any], base: str, key: str) -> Maker:
    """`base` is a "library:Class". A bare name is that of one of its subclasses in the library."""
    arguments, (module, _, base_name) = as_table(named), base.partition(":")
    name, library = arguments.pop("name").strip(), vars(import_module(module))
    own = {
        title.lower(): it
        for title, it in library.items()
        if isinstance(it, type) and issubclass(it, library[base_name]) and title != base_name
    }
    if "." not in name and ":" not in name and name.lower() not in own:
        advice = suggest(name, (it.__name__ for it in own.values()), listed=40)
        raise UserError(f"{module} has no {base_name} {name!r}. {advice}", key)
    try:
        found = own.get(name.lower()) or import_named(name)
        if not (
            issubclass(found, library[base_name]) if isinstance(found, type) else inspect.isfunction(found)
        ):
            raise TypeError(f"it is no {base_name} of {module}")
        inspect.signature(found).bind_partial(**arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{name}: {error}", key) from error
    maker = Maker(found, **with_variables(arguments, key))
    maker.key = key
    return maker
