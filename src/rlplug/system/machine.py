"""Facts about this machine and this process."""

import ctypes
import os
import platform
from functools import cache
from math import inf
from pathlib import Path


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
