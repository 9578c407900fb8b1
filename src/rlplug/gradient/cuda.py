"""Keeps a GPU busy: CUDA graphs, and uploads that the host does not wait for."""

import gc
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rlplug.recipe.tables import CompileMode

WARM_UP_CALLS = 2  # in which kernels are compiled and cuDNN picks its algorithms
ALIGNMENT = 256


def can_replay(device: str, mode: CompileMode) -> bool:
    return device.startswith("cuda") and mode != "off"


def host_copy(tensor: Tensor, device: str) -> Tensor:
    """A copy in main memory, pinned if `device` can then transfer it unaided."""
    pinned = device.startswith("cuda")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned).copy_(tensor)


class Replay:
    """Runs a function a few times as it is, and from then on as one CUDA graph with the same outputs."""

    def __init__(self, function: Callable[[], Sequence[Tensor]]) -> None:
        self._function, self._calls = function, 0
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> Sequence[Tensor]:
        self._calls += 1
        if self._calls <= WARM_UP_CALLS:
            return self._function()
        if self._calls == WARM_UP_CALLS + 1:
            gc.collect()  # an earlier run's graph that was freed during the capture would spoil it
            # A stream of its own keeps its cuBLAS workspace. Local errors let NCCL's watchdog be.
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._outputs = self._function()
        self._graph.replay()
        return self._outputs


class Staging:
    """Tensors at fixed addresses on the device, as a CUDA graph needs. Those from the host cross together."""

    def __init__(self, examples: list[Tensor], device: torch.device) -> None:
        self._spans, size = {}, 0
        for index, example in enumerate(examples):
            if example.is_cpu:
                self._spans[index] = slice(size, size + example.nbytes)
                size += -(-example.nbytes // ALIGNMENT) * ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = [
            self._bytes[self._spans[index]].view(it.dtype).view(it.shape)
            if it.is_cpu
            else torch.empty_like(it)
            for index, it in enumerate(examples)
        ]
        self._resident = [index for index in range(len(examples)) if index not in self._spans]

    def fill(self, sources: list[Tensor]) -> None:
        for index in self._resident:
            self.tensors[index].copy_(sources[index])
        if self._spans:
            # New each time: torch's allocator reuses pinned memory only once its transfer has ended.
            packed = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=True)
            array = packed.numpy()
            for index, span in self._spans.items():
                array[span] = sources[index].numpy().reshape(-1).view(np.uint8)
            self._bytes.copy_(packed, non_blocking=True)


class Mirror:
    """Keeps a buffer on a device, under all its aliases, in step with the copy that workers share."""

    def __init__(self, aliases: list[Tensor], shared: Tensor) -> None:
        self._aliases, self._shared = aliases, shared
        self.pull()

    def pull(self) -> None:
        self._aliases[0].copy_(self._shared)
        self._writes = self._count_writes()

    def push(self, is_forced: bool = False) -> None:
        """Only what this worker has changed, or it would undo another's change."""
        if is_forced or self._count_writes() != self._writes:
            self._shared.copy_(self._aliases[0])

    def _count_writes(self) -> int:
        return sum(alias._version for alias in self._aliases)
