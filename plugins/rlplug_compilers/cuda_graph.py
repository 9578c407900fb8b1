"""A recorded graph as a CUDA graph, whose kernels all start with one call."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlplug import Function, Recording

WARM_UP_CALLS = 2  # in which kernels are compiled and cuDNN picks its algorithms


def capture(recording: Recording) -> Function | None:
    return Replayed(recording.in_python(), recording) if recording.examples[0].is_cuda else None


class Replayed:
    """A CUDA graph has fixed addresses. Inputs are copied to them, unless it writes to those inputs."""

    def __init__(self, function: Function, recording: Recording) -> None:
        self._function, self._written = function, sorted(recording.written)
        self._read = [index for index in range(len(recording.examples)) if index not in recording.written]
        self._fixed = [torch.empty_like(recording.examples[index]) for index in self._read]
        self._addresses: list[int] = []
        self._calls = 0
        self._captured: tuple[list[int], Callable[[], None], Sequence[Tensor]] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        addresses = [inputs[index].data_ptr() for index in self._written]
        if self._captured is None or self._captured[0] != addresses:
            self._calls, self._addresses = 1 + self._calls * (addresses == self._addresses), addresses
            if self._calls <= WARM_UP_CALLS:
                return self._function(inputs)
            own = dict(enumerate(inputs)) | dict(zip(self._read, self._fixed, strict=True))
            self._captured = addresses, *record_kernels(lambda: self._function(list(own.values())))
        if self._fixed:
            torch._foreach_copy_(self._fixed, [inputs[index] for index in self._read])
        self._captured[1]()
        return self._captured[2]


def record_kernels(call: Callable[[], Sequence[Tensor]]) -> tuple[Any, Sequence[Tensor]]:
    """Gives the function that runs them, and the tensors that it fills. Recording runs none of them."""
    gc.collect()  # an earlier run's graph that was freed during the capture would spoil it
    graph = torch.cuda.CUDAGraph()
    # A stream of its own keeps its cuBLAS workspace. Local errors let NCCL's watchdog be.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        outputs = call()
    return graph.replay, outputs
