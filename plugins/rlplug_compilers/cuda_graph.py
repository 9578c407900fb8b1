"""A recorded graph as a CUDA graph, whose kernels all start with one call."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlplug import Function, Layout, Recording, notice

WARM_UP_CALLS = 2  # in which kernels are compiled and cuDNN picks its algorithms


def capture(recording: Recording) -> Function | None:
    return Replayed(recording.in_python(), recording) if is_all_on_cuda(recording) else None


def is_all_on_cuda(recording: Recording) -> bool:
    """A replay would leave out what is done on the CPU, and keep the first value of a scalar from there."""
    layouts = tree_leaves([node.meta.get("layout") for node in recording.graph.nodes])
    return {it.device.type for it in layouts if isinstance(it, Layout)} == {"cuda"}


class Replayed:
    """A CUDA graph has fixed addresses. Inputs are copied to them, unless it writes to those inputs."""

    def __init__(self, function: Function, recording: Recording) -> None:
        self._function, self._written = function, sorted(recording.written)
        self._read = [index for index in range(len(recording.examples)) if index not in recording.written]
        self._fixed = [recording.examples[index].clone() for index in self._read]
        self._addresses: list[int] = []
        self._calls, self._has_failed = 0, False
        self._captured: tuple[list[int], Callable[[], None], Sequence[Tensor]] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        addresses = [inputs[index].data_ptr() for index in self._written]
        if self._captured is None or self._captured[0] != addresses:
            self._calls, self._addresses = 1 + self._calls * (addresses == self._addresses), addresses
            if self._calls <= WARM_UP_CALLS or self._has_failed:
                return self._function(inputs)
            own = dict(enumerate(inputs)) | dict(zip(self._read, self._fixed, strict=True))
            try:
                self._captured = addresses, *record_kernels(lambda: self._function(list(own.values())))
            except RuntimeError as error:
                self._has_failed = True
                notice(f"A CUDA graph failed, so its kernels start one by one: {str(error).splitlines()[0]}")
                return self._function(inputs)
        if self._fixed:
            torch._foreach_copy_(self._fixed, [inputs[index] for index in self._read])
        self._captured[1]()
        return self._captured[2]


def record_kernels(call: Callable[[], Sequence[Tensor]]) -> tuple[Any, Sequence[Tensor]]:
    """Gives the function that runs them, and the tensors that it fills. Recording runs none of them."""
    gc.collect()  # an earlier run's graph that was freed during the capture would spoil it
    graph = torch.cuda.CUDAGraph()
    # A stream of its own keeps its cuBLAS workspace. Local errors let NCCL's watchdog be.
    # The outer context puts the current stream back, which the inner one fails to do after an error.
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = call()
    return graph.replay, outputs
