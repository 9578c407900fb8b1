"""Whose code may be recorded: the libraries', and that of a class which itself says `traceable = True`."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.parametrize import type_before_parametrizations

from rlplug.contracts.settings import Settings

LIBRARIES = {"rlplug", "torch", "torchrl", "tensordict", "numpy", *sys.stdlib_module_names}
CONTAINERS = (dict, list, tuple, set)
LARGEST_CONTAINER = 1000  # a longer one holds data, and no parts


class PlainIfNeeded(nn.Module):
    """A module that can call one of its children as plain PyTorch from within a recorded graph."""

    def plain_child(self) -> nn.Module | None:
        """The child, if it is not to be recorded."""
        return None


def is_library(owner: Any) -> bool:
    """Of a class or a function."""
    if (package := _package(owner)) in sys.stdlib_module_names and isinstance(owner, type):
        return not issubclass(
            owner, nn.Module | Distribution
        )  # `type(...)` takes its module from a metaclass
    return package in LIBRARIES


def says_so(kind: type, promise: str = "traceable") -> bool:
    """A subclass is new code, and so inherits no promise."""
    return vars(kind).get(promise) is True


def class_of(value: Any) -> type:
    return type_before_parametrizations(value) if isinstance(value, nn.Module) else type(value)


def reachable(roots: Iterable[Any], skips_plain: bool = False) -> Iterator[tuple[Any, Any]]:
    """The modules, containers, functions and users' objects that `roots` hold, each with its holder.

    The holder is the nearest object above it whose class is not a library's. TorchRL keeps some modules out
    of torch's own tree, so every attribute is followed.
    """
    pending, seen = [(root, None) for root in roots], set()
    while pending:
        value, holder = pending.pop()
        if id(value) in seen or (held := _held(value)) is None:
            continue
        seen.add(id(value))
        yield value, holder
        if skips_plain and isinstance(value, PlainIfNeeded):
            seen.add(id(value.plain_child()))
        own = holder if is_library(class_of(value)) else value
        pending += [
            (item, own) for item in held if item is not None and not isinstance(item, int | float | str)
        ]


def modules_in(roots: Iterable[Any]) -> list[nn.Module]:
    return [value for value, _ in reachable(roots) if isinstance(value, nn.Module)]


def first_undeclared(roots: Iterable[Any], builder: Any = None) -> str | None:
    """Why something in `roots` may not be recorded. `builder` is the algorithm that has put them together."""
    for value, holder in reachable(roots, skips_plain=True):
        if isinstance(value, FunctionType):
            # A bare function goes by the class that holds it, or has built it, if they share a package.
            homes = [class_of(it) for it in (holder, builder) if it is not None and says_so(class_of(it))]
            is_vouched = any(_package(it) == _package(value) for it in homes) or vars(value).get("traceable")
            if not (is_library(value) or is_vouched):
                return f"the function {value.__qualname__} belongs to no class that says `traceable = True`"
        elif callable(value) or isinstance(value, Distribution):
            kind = value if isinstance(value, type) else class_of(value)
            if not (is_library(kind) or says_so(kind)):
                return f"the class {kind.__name__} does not say `traceable = True`"
    return None


def _package(owner: Any) -> str:
    return str(owner.__module__).partition(".")[0]


def _held(value: Any) -> Iterable[Any] | None:
    """None for what holds no code and no changeable setting."""
    if isinstance(value, Tensor):
        return [value._backward_hooks] if value._backward_hooks else None
    if isinstance(value, CONTAINERS):
        is_data = len(value) > LARGEST_CONTAINER
        return () if is_data else value.values() if isinstance(value, dict) else value
    if isinstance(value, type):
        return () if issubclass(value, nn.Module | Distribution) else None
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        cells = () if is_library(value) else value.__closure__ or ()
        return [cell.cell_contents for cell in cells if "empty" not in repr(cell)]
    if isinstance(value, Settings | ModuleType) or not hasattr(value, "__dict__"):
        return None
    is_followed = isinstance(value, nn.Module | SimpleNamespace) or not is_library(type(value))
    return vars(value).values() if is_followed else None
