"""The network, as a search calls it: arrays of planes in, arrays of logits and values out."""

import torch
from torch import Tensor

from rlplug import Array, Function, host_copy, recorded
from rlplug_search.alphazero.network import PolicyAndValue, folded

SMALLEST_BATCH = 16


class Inference:
    """On a GPU, batches are padded to a few sizes, so that each size is one recorded graph."""

    def __init__(self, network: PolicyAndValue, rows: int, width: int) -> None:
        self._network, self._device = folded(network), (device := network.device)
        self._planes = host_copy(torch.zeros(rows, width), device)
        self.planes: Array = self._planes.numpy()
        """The caller fills its first rows."""
        self._functions: dict[int, Function] = {}

    def use(self, network: PolicyAndValue) -> None:
        self._network.load_state_dict(folded(network).state_dict())

    def __call__(self, count: int) -> tuple[Array, Array]:
        if self._device == "cpu":
            with torch.inference_mode():
                logits, values = self._network(self._planes[:count])
            return logits.numpy(), values.contiguous().numpy()
        size = min(max(1 << (count - 1).bit_length(), SMALLEST_BATCH), len(self._planes))
        if size not in self._functions:
            self._functions[size] = recorded("network", self._network, self._joined, self._network.compilers)
        (answers,) = self._functions[size]([self._planes[:size].to(self._device, non_blocking=True)])
        array = answers[:count].numpy(force=True)  # the only wait for the device
        return array[:, :-1].copy(), array[:, -1].copy()

    def _joined(self, inputs: list[Tensor]) -> list[Tensor]:
        logits, values = self._network(inputs[0])
        return [torch.cat([logits, values[:, None]], 1)]
