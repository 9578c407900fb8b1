"""Networks for vectors and for images. Each can end in an LSTM."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt

from rlplug import NetworkPlugin, NetworkSettings, Widths, hookimpl

if TYPE_CHECKING:
    from rlplug import Spaces

RLPLUG_API = 1

Convolution = tuple[PositiveInt, PositiveInt, PositiveInt]
Convolutions = Annotated[list[Convolution], Field(max_length=256)]


class MlpSettings(NetworkSettings):
    hidden: Widths = Field(default_factory=lambda: [64, 64])
    """Units in each layer. With none, the algorithm's heads are linear in the observation."""
    activation: Literal["tanh", "relu"] = "tanh"
    """After each layer."""
    init: Literal["orthogonal", "uniform"] = "orthogonal"
    """How weights start. "uniform" is torch's own way, which is smaller."""


class NatureSettings(NetworkSettings):
    convolutions: Convolutions = Field(default_factory=lambda: [(32, 8, 4), (64, 4, 2), (64, 3, 1)])
    """Filters, kernel size and stride of each layer."""
    hidden: Widths = Field(default_factory=lambda: [512])
    """Units in each layer after the convolutions."""


class A3cSettings(NatureSettings):
    convolutions: Convolutions = Field(default_factory=lambda: [(16, 8, 4), (32, 4, 2)])
    hidden: Widths = Field(default_factory=lambda: [256])


class ResNetSettings(NetworkSettings):
    blocks: Annotated[int, Field(ge=0, le=100)] = 3
    """Residual blocks, of two 3 x 3 convolutions each, after a first convolution."""
    filters: Annotated[int, Field(gt=0, le=1024)] = 32
    """In each convolution."""
    batch_norm: bool = False
    """Batch normalisation after each convolution. It suits only an algorithm that acts in evaluation mode."""


def _for_vectors(spaces: "Spaces") -> int:
    return int(not spaces.has_images)


def _for_images(spaces: "Spaces") -> int:
    return int(spaces.has_images)


@hookimpl
def rlplug_networks() -> Iterator[NetworkPlugin]:
    yield NetworkPlugin(
        name="mlp",
        summary="Fully connected layers; the default without images",
        settings=MlpSettings,
        implementation="rlplug_networks.networks:Mlp",
        suits=_for_vectors,
    )
    yield NetworkPlugin(
        name="nature-cnn",
        summary="The convolutional network of Mnih et al. (2015); the default with images",
        settings=NatureSettings,
        implementation="rlplug_networks.networks:Cnn",
        suits=_for_images,
    )
    yield NetworkPlugin(
        name="a3c-cnn",
        summary="The smaller convolutional network of Mnih et al. (2016)",
        settings=A3cSettings,
        implementation="rlplug_networks.networks:Cnn",
    )
    yield NetworkPlugin(
        name="resnet",
        summary="The residual tower of AlphaGo Zero, for boards",
        settings=ResNetSettings,
        implementation="rlplug_networks.resnet:ResNet",
    )
