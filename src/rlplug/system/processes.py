"""Starting Python processes, and importing what a user names."""

import multiprocessing
import os
import signal
import sys
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# SLURM can send SIGUSR1 ahead of a job's end. Windows has no such signal.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
OWN_SAFE_PATH = "rlplug"
if os.environ.get("PYTHONSAFEPATH") == OWN_SAFE_PATH:  # this is a child, whose simulator may start scripts
    del os.environ["PYTHONSAFEPATH"]


@contextmanager
def safe_python_path() -> Iterator[None]:
    """A Python that starts inside this block imports nothing from the current folder, unless it is told to.

    Children run with -c or -m, which put that folder first, and it may be someone else's run.
    """
    if "PYTHONSAFEPATH" in os.environ:
        yield
        return
    os.environ["PYTHONSAFEPATH"] = OWN_SAFE_PATH
    try:
        yield
    finally:
        os.environ.pop("PYTHONSAFEPATH", None)


@contextmanager
def main_module(name: str | None) -> Iterator[None]:
    """Has processes that start inside this block take module `name`, or none, for the main program.

    Python's spawn and Lightning's launcher would otherwise run the user's script or test runner again.
    """
    stand_in = ModuleType("__main__")
    stand_in.__spec__ = find_spec(name) if name else None
    original, sys.modules["__main__"] = sys.modules["__main__"], stand_in
    try:
        with safe_python_path():
            yield
    finally:
        sys.modules["__main__"] = original


def follow_parent() -> None:
    """For a child of `multiprocessing`: it leaves signals to its parent, and exits when that one dies.

    A terminal or a scheduler signals every process; the main one saves the run and then ends the others.
    """

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def import_named(name: str) -> Any:
    """The "module:attribute" or "module:" that a user names, which may be in the current folder."""
    module, colon, attribute = name.partition(":")
    is_installed = (top := module.partition(".")[0]) in sys.modules or not top or find_spec(top)
    if not is_installed and PathFinder.find_spec(top, [folder := str(Path.cwd())]):
        sys.path.append(folder)  # last, so that a stray file there cannot take the place of a library
    if colon and not attribute:
        return import_module(module)
    return resolve_name(module + colon + unicodedata.normalize("NFKC", attribute))  # as Python reads names
