"""The residual tower of Silver et al. (2017)."""

from math import prod

import torch
from torch import Tensor, nn

from rlplug import Network, Spaces, UserError
from rlplug_networks import ResNetSettings


class ResNet(Network):
    """Reads an image, or a Box as [planes, height, width]. Its features are `channels` for each point."""

    traceable = True

    def __init__(self, settings: ResNetSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        (field, *others), shape = spaces.observations.values(), spaces.observation_space.shape
        if others or not shape or len(shape) > 3 or (len(shape) > 1 and prod(shape) != prod(field.shape)):
            raise UserError(f"needs one board, and not {spaces.observation_space}", "network.name")
        if field.is_image:
            self.shape = (field.shape[2], *field.shape[:2])
        else:
            self.shape = {1: (*field.shape, 1, 1), 2: (-1, *shape), 3: (-1, *shape[1:])}[len(shape)]
        planes = torch.empty(field.shape).view(self.shape).shape[0]
        self.channels = filters = settings.filters
        self.size = filters * self.shape[1] * self.shape[2]

        def layer(inputs: int) -> nn.Sequential:
            kernel = [min(3, 2 * side - 1) for side in self.shape[1:]]
            padding = (kernel[0] // 2, kernel[1] // 2)
            conv = nn.Conv2d(
                inputs, filters, (kernel[0], kernel[1]), 1, padding, bias=not settings.batch_norm
            )
            return nn.Sequential(conv, *[nn.BatchNorm2d(filters)] * settings.batch_norm)

        self.stem = layer(planes)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(filters), nn.ReLU(inplace=True), layer(filters))
            for _ in range(settings.blocks)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        (board,) = observations.values()
        planes = board.reshape(len(board), *self.shape).contiguous(memory_format=torch.channels_last)
        planes = self.stem(planes).relu_()
        for block in self.blocks:
            planes = block(planes).add_(planes).relu_()
        return planes.movedim(1, -1).flatten(1)
