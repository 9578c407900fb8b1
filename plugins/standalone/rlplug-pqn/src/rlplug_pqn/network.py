from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from rlplug import Network, Spaces
from rlplug_pqn import LayerNormSettings


class LayerNormMlp(Network):
    traceable = True

    def __init__(self, settings: LayerNormSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        sizes = [sum(prod(field.shape) for field in spaces.observations.values()), *settings.hidden]
        self.layers, self.size = nn.Sequential(), sizes[-1]
        for inputs, outputs in pairwise(sizes):
            self.layers.extend([nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()])

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.layers(torch.cat([part.flatten(1) for part in observations.values()], 1))
