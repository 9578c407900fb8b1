from math import prod

import torch
from torch import Tensor, nn

from rlplug import Network, Spaces

from . import NewNameSettings


class NewName(Network):
    """Maps observations to `size` features. The algorithm adds its heads, and rlplug any LSTM."""

    traceable = True  # it is tensor operations alone, so rlplug may record it as a fast graph

    def __init__(self, settings: NewNameSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.size = width = settings.width
        self.first = nn.Linear(sum(prod(field.shape) for field in spaces.observations.values()), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(settings.blocks)
        )

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        features = self.first(torch.cat([part.flatten(1) for part in observations.values()], 1))
        for block in self.blocks:
            features = features + block(features)
        return features.tanh()
