from collections.abc import Callable
from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from rlplug import KeptReLU, Network, Spaces, UserError
from rlplug.kit import orthogonal
from rlplug_networks import Convolution, MlpSettings, NatureSettings


class Mlp(Network):
    """Reads every part of the observation, images included, as one vector."""

    def __init__(self, settings: MlpSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        sizes = [sum(prod(field.shape) for field in spaces.observations.values()), *settings.hidden]
        self.layers = _dense(sizes, nn.Tanh if settings.activation == "tanh" else nn.ReLU)
        self.size = sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.layers(_join([part.flatten(1) for part in observations.values()]))


class Cnn(Network):
    """Convolutions for each image. Their results and any other observations go through dense layers."""

    def __init__(self, settings: NatureSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        if not spaces.has_images:
            raise UserError(
                f'needs uint8 images, and finds none in {spaces.observation_space}. Use "mlp".',
                "network.name",
            )
        self.towers = nn.ModuleDict()
        size = 0
        for key, field in spaces.observations.items():
            shape = field.shape
            if field.is_image:
                self.towers[key], shape = _tower(shape, settings.convolutions)
            size += prod(shape)
        sizes = [size, *settings.hidden]
        self.layers = _dense(sizes, KeptReLU)
        self.size = sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        # Flattened with channels last, as the convolutions leave them, which needs no copy.
        parts = [
            self.towers[key](part).movedim(1, -1).flatten(1) if key in self.towers else part
            for key, part in observations.items()
        ]
        return self.layers(_join(parts))


def _tower(shape: tuple[int, ...], convolutions: list[Convolution]) -> tuple[nn.Module, tuple[int, ...]]:
    channels, height, width = shape
    layers = nn.Sequential()
    for filters, kernel, stride in convolutions:
        if kernel > min(height, width):
            raise UserError(
                f"a kernel of {kernel} does not fit on {height} x {width} pixels", "network.convolutions"
            )
        layers.extend([orthogonal(nn.Conv2d(channels, filters, kernel, stride)), KeptReLU()])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return layers.to(memory_format=torch.channels_last), (channels, height, width)  # type: ignore[call-overload]


def _dense(sizes: list[int], activation: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(
        *(layer for pair in pairwise(sizes) for layer in (orthogonal(nn.Linear(*pair)), activation()))
    )


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
