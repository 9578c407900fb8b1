"""Compiles a recorded graph to a shared library with AOTInductor, and keeps it for later runs.

`torch.compile` would spend seconds of every start on finding its cached code, and more time on each
call than a small network needs. A library loads in milliseconds and is called directly.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor, fx

from rlplug.console import notice
from rlplug.machine import safe_python_path


def has_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


def load_native(
    graph: fx.GraphModule, inputs: list[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]] | None:
    """The compiled graph, or None if this machine cannot build it."""
    folder = Path(os.environ.get("RLPLUG_CACHE") or user_cache_path("rlplug"))
    path = folder / f"{_fingerprint(graph, inputs)}.pt2"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # one worker builds; the others wait for it
            if not path.exists():
                _build(graph, inputs, path)
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1)
    except Exception as error:
        notice(f"Compiling failed, so the graph runs as a trace: {str(error).strip().splitlines()[0]}")
        return None
    return loader.run


def _build(graph: fx.GraphModule, inputs: list[Tensor], path: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    notice("Compiling a graph. Later runs will find it in the cache.")
    unfinished = path.with_suffix(".partial.pt2")
    program = torch.export.export(graph, tuple(inputs))
    with safe_python_path():
        aoti_compile_and_package(program, package_path=str(unfinished))
    unfinished.replace(path)


def _fingerprint(graph: fx.GraphModule, inputs: list[Tensor]) -> str:
    """Covers all that the machine code depends on: home folders are often shared by unlike machines."""
    facts = [
        graph.code,
        [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type) for tensor in inputs],
        torch.__version__,
        torch.get_num_threads(),
        sorted(torch.cpu.get_capabilities().items()),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
