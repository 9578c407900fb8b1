"""Torch's recurrent cells as memories."""

import torch
from torch import Tensor, nn

from rlplug import Memory, MemorySettings


class Gru(nn.GRUCell):
    traceable = True

    def __init__(self, settings: MemorySettings, inputs: int) -> None:
        super().__init__(inputs, settings.size)
        self.size = self.state_size = settings.size

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return (state := super().forward(features, state)), state


class Lstm(nn.LSTMCell):
    """Its state is the output and then the cells."""

    traceable = True

    def __init__(self, settings: MemorySettings, inputs: int) -> None:
        super().__init__(inputs, settings.size)
        self.size, self.state_size = settings.size, 2 * settings.size

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        hidden, cells = state.chunk(2, -1)
        hidden, cells = super().forward(features, (hidden, cells))
        return hidden, torch.cat([hidden, cells], -1)


Memory.register(Gru)
Memory.register(Lstm)
