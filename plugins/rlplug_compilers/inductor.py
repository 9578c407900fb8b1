"""Compiles a recorded graph to a shared library with AOTInductor, and keeps it for later runs.

`torch.compile` would spend seconds of every start on finding its cached code, and more time on each
call than a small network needs. A library loads in milliseconds and is called directly.
"""

import hashlib
import os
import warnings
from pathlib import Path

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor, fx

from rlplug import Function, Recording, notice, safe_python_path
from rlplug_compilers.cuda_graph import Replayed, is_all_on_cuda
from rlplug_compilers.mkl import turn_narrow_products

OPTIONS = {"fallback_random": True}  # torch's own draws, so that a seed means what it does in plain code


def compile_natively(recording: Recording) -> Function | None:
    graph, captured = recording.module(), recording.captured
    if is_all_on_cuda(recording):
        compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=dict(OPTIONS))
        return Replayed(torch.no_grad()(lambda inputs: compiled(*inputs, *captured)), recording)
    if not recording.examples[0].is_cpu:
        return None
    turn_narrow_products(graph)
    inputs = list(map(torch.clone, [*recording.examples, *captured]))
    folder = Path(os.environ.get("RLPLUG_CACHE") or user_cache_path("rlplug"))
    path = folder / f"{_fingerprint(graph, inputs)}.pt2"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # one worker builds; the others wait for it
        if not path.exists():
            _build(graph, inputs, path)
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1)
    return lambda inputs: loader.run(inputs + captured)


def _build(graph: fx.GraphModule, inputs: list[Tensor], path: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    notice("Compiling a graph. Later runs will find it in the cache.")
    unfinished = path.with_suffix(".partial.pt2")
    with safe_python_path(), warnings.catch_warnings(action="ignore"):  # of deprecations inside torch
        program = torch.export.export(graph, tuple(inputs))
        aoti_compile_and_package(program, package_path=str(unfinished), inductor_configs=dict(OPTIONS))
    unfinished.replace(path)


def _fingerprint(graph: fx.GraphModule, inputs: list[Tensor]) -> str:
    """Covers all that the machine code depends on: home folders are often shared by unlike machines."""
    facts = [
        graph.code,
        OPTIONS,
        [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type) for tensor in inputs],
        torch.__version__,
        torch.get_num_threads(),
        sorted(torch.cpu.get_capabilities().items()),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
