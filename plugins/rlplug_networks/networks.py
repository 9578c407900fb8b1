from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from rlplug import KeptReLU, Network, Spaces, UserError
from rlplug.kit import orthogonal
from rlplug_networks import Convolution, MlpSettings, NatureSettings


class Mlp(Network):
    """Reads every part of the observation, images included, as one vector."""

    traceable = True

    def __init__(self, settings: MlpSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        sizes = [sum(prod(field.shape) for field in spaces.observations.values()), *settings.hidden]
        activation = nn.Tanh if settings.activation == "tanh" else partial(nn.ReLU, inplace=True)
        self.layers = dense(sizes, activation, is_orthogonal=settings.init == "orthogonal")
        self.size = sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.layers(_join([part.flatten(1) for part in observations.values()]))


class Cnn(Network):
    """Convolutions for each image. Their results and any other observations go through dense layers."""

    traceable = True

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
                self.towers[key], shape = tower(shape, settings.convolutions)
            size += prod(shape)
        sizes = [size, *settings.hidden]
        self.layers = dense(sizes, KeptReLU, WideLinear)
        self.size = sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        # Flattened with channels last, as the convolutions leave them, which needs no copy.
        parts = [
            self.towers[key](part).movedim(1, -1).flatten(1) if key in self.towers else part
            for key, part in observations.items()
        ]
        return self.layers(_join(parts))


def tower(shape: tuple[int, ...], convolutions: list[Convolution]) -> tuple[nn.Module, tuple[int, ...]]:
    height, width, channels = shape
    layers = nn.Sequential()
    for filters, kernel, stride in convolutions:
        if kernel > min(height, width):
            raise UserError(
                f"a kernel of {kernel} does not fit on {height} x {width} pixels", "network.convolutions"
            )
        layers.extend([orthogonal(Conv(channels, filters, kernel, stride)), KeptReLU()])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return layers.to(memory_format=torch.channels_last), (channels, height, width)  # type: ignore[call-overload]


def dense(
    sizes: list[int],
    activation: Callable[[], nn.Module],
    linear: type[nn.Linear] = nn.Linear,
    is_orthogonal: bool = True,
) -> nn.Module:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        layer = linear(inputs, outputs)
        layers.extend([orthogonal(layer) if is_orthogonal else layer, activation()])
    return layers


class Conv(nn.Conv2d):
    """For one image, a plain matrix product takes less time than oneDNN spends on preparing."""

    traceable = True

    def forward(self, images: Tensor) -> Tensor:
        if len(images) > 1 or not images.is_cpu:
            return super().forward(images)
        size, stride = self.kernel_size[0], self.stride[0]
        patches = images.unfold(2, size, stride).unfold(3, size, stride).movedim(1, -1).flatten(3)
        return nn.functional.linear(patches, self.weight.movedim(1, -1).flatten(1), self.bias).movedim(-1, 1)


class WideLinear(nn.Linear):
    """With the weights on the left, MKL multiplies 16 to 100 rows by a large matrix up to a third faster."""

    traceable = True

    def forward(self, features: Tensor) -> Tensor:
        if not (16 <= len(features) <= 100 and features.is_cpu):
            return super().forward(features)
        return torch.addmm(self.bias[:, None], self.weight, features.T).T.contiguous()


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
