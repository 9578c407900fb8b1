"""Facts about this machine and this process."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # Linux only
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def main_module(name: str | None) -> Iterator[None]:
    """Has processes that start inside this block take module `name`, or none, for the main program.

    Python's spawn and Lightning's launcher would otherwise run the user's script or test runner again.
    """
    stand_in = ModuleType("__main__")
    stand_in.__spec__ = find_spec(name) if name else None
    original, sys.modules["__main__"] = sys.modules["__main__"], stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = original
