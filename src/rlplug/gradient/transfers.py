"""Moves tensors between main memory and a GPU without making the host wait."""

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 256


def has_pinned_transfers(device: torch.device) -> bool:
    return device.type == "cuda"


def host_copy(tensor: Tensor, device: str) -> Tensor:
    """A copy in main memory, pinned if `device` can then transfer it unaided."""
    pinned = device.startswith("cuda")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned).copy_(tensor)


class Staging:
    """Brings a batch to the device. Its tensors from main memory cross together."""

    def __init__(self, examples: list[Tensor], device: torch.device) -> None:
        self._spans, size = {}, 0
        for index, example in enumerate(examples):
            if example.is_cpu:
                self._spans[index] = slice(size, size + example.nbytes)
                size += -(-example.nbytes // ALIGNMENT) * ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self._arrivals = {
            index: self._bytes[span].view(examples[index].dtype).view(examples[index].shape)
            for index, span in self._spans.items()
        }

    def fill(self, sources: list[Tensor]) -> list[Tensor]:
        if self._spans:
            # New each time: torch's allocator reuses pinned memory only once its transfer has ended.
            packed = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=self._bytes.is_cuda)
            array = packed.numpy()
            for index, span in self._spans.items():
                array[span] = sources[index].numpy().reshape(-1).view(np.uint8)
            self._bytes.copy_(packed, non_blocking=True)
        return [self._arrivals.get(index, source) for index, source in enumerate(sources)]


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
