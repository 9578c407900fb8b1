"""Ways to run a recorded graph faster than one operation at a time."""

import os
import shutil
from collections.abc import Iterator

from rlplug import CompilerPlugin, hookimpl

RLPLUG_API = 1


def has_cpp_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


@hookimpl
def rlplug_compilers() -> Iterator[CompilerPlugin]:
    yield CompilerPlugin(
        name="inductor",
        summary="Machine code from torch's Inductor, for long runs of large networks",
        implementation=f"{__name__}.inductor:compile_natively",
        modes=("native",),
        priority=40,
        is_available=has_cpp_compiler,
    )
    yield CompilerPlugin(
        name="cuda-graph",
        summary="Replays a graph's kernels on a CUDA device with one launch",
        implementation=f"{__name__}.cuda_graph:capture",
        priority=30,
    )
    yield CompilerPlugin(
        name="tape",
        summary="Runs a graph of small tensors in one numba kernel, on one thread",
        implementation=f"{__name__}.tape.program:write_tape",
        priority=20,
    )
    yield CompilerPlugin(
        name="mkl",
        summary="Torch's own kernels for the CPU, around the cases in which MKL is slow",
        implementation=f"{__name__}.mkl:rewrite",
        priority=10,
    )
