"""Facts about this machine and this process."""

import ctypes
import multiprocessing
import os
import platform
import random
import signal
import sys
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from math import inf
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# SLURM can send SIGUSR1 ahead of a job's end. Windows has no such signal.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]

OWN_SAFE_PATH = "rlplug"
if os.environ.get("PYTHONSAFEPATH") == OWN_SAFE_PATH:  # this is a child, whose simulator may start scripts
    del os.environ["PYTHONSAFEPATH"]


def usable_cores() -> int:
    """The cores that this process may keep busy, within a container's quota and any RLPLUG_CORES."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    given = os.environ.get("RLPLUG_CORES", "")
    return max(int(min(count, _quotas()[0], int(given) if given.isdecimal() else inf)), 1)


def usable_memory() -> int:
    """The bytes that this process may use, within a container's or a scheduler's limit."""
    import psutil

    return int(min(psutil.virtual_memory().total, _quotas()[1]))


@cache
def _quotas(root: Path = Path("/")) -> tuple[float, float]:
    """The tightest limits on cores and on bytes, among Linux's control groups around this process."""

    def read(path: Path) -> list[str]:
        return path.read_text().split() if path.is_file() else []

    cores, memory = [inf], [inf]
    for line in read(root / "proc/self/cgroup"):
        _, controllers, name = ["", "", *line.split(":", 2)][-3:]
        top, own = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
        for folder in (top / part for part in (own, *own.parents)):
            # Version 2's name comes first, and then version 1's.
            share = read(folder / "cpu.max") or read(folder / "cpu.cfs_quota_us") + read(
                folder / "cpu.cfs_period_us"
            )
            size = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
            cores += [int(share[0]) / int(share[1])] if share and share[0].isdigit() else []
            memory += [int(size[0])] if size and size[0].isdigit() else []
    return min(cores), min(memory)


def limit_spinning() -> None:
    """Has torch's idle threads soon give up their cores, which a simulator's threads need next.

    OpenMP reads this when torch is first imported. By default its threads spin for milliseconds.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "500")


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each update would fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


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


def seed_globally(seed: int) -> None:
    """Many environments draw from the global generators. A process without torch stays without it."""
    import numpy as np

    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def import_named(name: str) -> Any:
    """The "module:attribute" or "module:" that a user names, which may be in the current folder."""
    module, colon, attribute = name.partition(":")
    is_installed = (top := module.partition(".")[0]) in sys.modules or not top or find_spec(top)
    if not is_installed and PathFinder.find_spec(top, [folder := str(Path.cwd())]):
        sys.path.append(folder)  # last, so that a stray file there cannot take the place of a library
    if colon and not attribute:
        return import_module(module)
    return resolve_name(module + colon + unicodedata.normalize("NFKC", attribute))  # as Python reads names
