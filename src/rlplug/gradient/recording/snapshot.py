"""Notices when something changes that a graph has taken to be fixed."""

from collections.abc import Callable, Iterable, Mapping
from inspect import unwrap
from itertools import chain
from operator import is_
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rlplug.gradient.recording.eligibility import LARGEST_CONTAINER, class_of, is_library, reachable

TORCH_TABLES = (
    "_parameters",
    "_modules",
    "_buffers",
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_hooks",
)
SETTINGS = (int, float, str, tuple, np.generic, FunctionType, MethodType)
ABSENT = object()


class Change(NamedTuple):
    name: str
    is_structural: bool
    """A tensor or a module is another, which a new recording takes in. Otherwise it is a Python value."""


class _Watched(NamedTuple):
    name: str
    live: Any
    before: dict[Any, Any]
    is_users: bool
    """Libraries also keep caches and notes in attributes, which mean nothing."""


class Snapshot:
    """Of the attributes, containers, class attributes and globals of all that `roots` hold."""

    def __init__(self, roots: Iterable[Any], only_parameters: bool = False) -> None:
        self._watched: list[_Watched] = []
        self._readers: list[tuple[str, Callable[[], Any], Any]] = []
        self._known: set[int] = set()
        for value, holder in reachable(roots, skips_plain=not only_parameters):
            if isinstance(value, nn.Module):
                for table in TORCH_TABLES[: 2 if only_parameters else None]:
                    self._watch(class_of(value).__name__, vars(value)[table], True)
                self._known.update(id(it) for key, it in vars(value).items() if key in LIBRARY_TABLES)
            if not only_parameters:
                self._watch_values(value, holder)
        self._views = [it.live.values() if isinstance(it.live, Mapping) else it.live for it in self._watched]
        self._values = list(chain.from_iterable(self._views))
        self._tensors = [
            it for it in self._values if isinstance(it, Tensor) and type(it) in (Tensor, nn.Parameter)
        ]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def change(self, in_a_call: bool = False) -> Change | None:
        """`in_a_call` passes over what is worked out on first use, and over libraries' notes."""
        values, found = list(chain.from_iterable(self._views)), None
        if len(values) != len(self._values) or not all(map(is_, values, self._values)):
            changes = [change for it in self._watched for change in _changes(it, in_a_call)]
            found, self._values = min(changes, key=lambda it: it.is_structural, default=None), values
        for name, read, before in self._readers:
            if (now := read()) is not before and not _is_equal(now, before):
                return Change(name, isinstance(now, Tensor | nn.Module))
        if found is None and self._addresses != list(map(Tensor.data_ptr, self._tensors)):
            return Change("a tensor's data", True)
        return found

    def _watch(self, name: str, live: Any, is_users: bool) -> None:
        if id(live) not in self._known and len(live) <= LARGEST_CONTAINER:
            self._known.add(id(live))
            self._watched.append(_Watched(name, live, _items(live), is_users))

    def _watch_values(self, value: Any, holder: Any) -> None:
        kind = class_of(value)
        if isinstance(value, dict | list | set):
            if holder is not None:
                self._watch(f"a {kind.__name__} of {class_of(holder).__name__}", value, False)
        elif isinstance(value, FunctionType):
            self._watch_function(value)
        elif hasattr(value, "__dict__") and not isinstance(value, type | Tensor | MethodType):
            self._watch(kind.__name__, vars(value), not is_library(kind))
            for key, array in vars(value).items() if not is_library(kind) else ():
                if isinstance(array, np.ndarray) and array.size <= LARGEST_CONTAINER:
                    self._readers.append((f"{kind.__name__}.{key}", array.tobytes, array.tobytes()))
            for base in kind.__mro__:
                if not is_library(base) and id(base) not in self._known:
                    self._known.add(id(base))
                    self._watch(base.__name__, vars(base), False)
                    for member in vars(base).values():
                        self._watch_function(getattr(member, "fget", member))

    def _watch_function(self, function: Any) -> None:
        if not isinstance(function, FunctionType) or is_library(function := unwrap(function)):
            return
        names, code = function.__globals__, function.__code__
        for name in set(code.co_names) & names.keys():
            if isinstance(names[name], dict | list):
                self._watch(name, names[name], False)
            elif isinstance(names[name], int | float | str | tuple | Tensor | None):
                self._readers.append((name, lambda name=name: names.get(name), names[name]))  # type: ignore[misc]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and "empty" not in repr(cell):
                self._readers.append((name, lambda cell=cell: cell.cell_contents, cell.cell_contents))  # type: ignore[misc]


LIBRARY_TABLES = {*vars(nn.Module()), "_cache"}


def _items(live: Any) -> dict[Any, Any]:
    return dict(live) if isinstance(live, Mapping) else dict(enumerate(live))


def _changes(watched: _Watched, in_a_call: bool) -> Iterable[Change]:
    now, before = _items(watched.live), watched.before
    for key in now.keys() | before.keys():
        pair = old, new = before.get(key, ABSENT), now.get(key, ABSENT)
        if old is new or key == "training" or _is_equal(old, new):
            continue
        if in_a_call and (old is None or old is ABSENT):
            continue
        is_structural = any(isinstance(it, Tensor | nn.Module) for it in pair) and not isinstance(
            new, SETTINGS
        )
        is_setting = (all if in_a_call else any)(isinstance(it, SETTINGS) for it in pair)
        if watched.is_users or is_setting or (is_structural and not in_a_call):
            yield Change(f"{watched.name}.{key}" if isinstance(key, str) else watched.name, is_structural)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(
            a is b or _is_equal(a, b) for a, b in zip(first, second, strict=True)
        )
    return all(isinstance(it, (*SETTINGS, bytes)) for it in (first, second)) and bool(first == second)
