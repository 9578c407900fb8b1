"""Networks for vectors and for images. Each can end in a memory."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt

from rlplug import MemoryPlugin, Named, NetworkPlugin, NetworkSettings, Widths, as_table, hookimpl

if TYPE_CHECKING:
    from rlplug import Spaces

RLPLUG_API = 1

SHORTEST_SIDE = 5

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


class PartsSettings(MlpSettings):
    activation: Literal["tanh", "relu"] = "relu"
    width: Annotated[int, Field(gt=0, le=1024)] = 16
    """Filters on a grid, and the length of an embedding. Each element of a set gets twice as many units."""
    convolutions: Convolutions = Field(default_factory=lambda: [(32, 8, 4), (64, 4, 2), (64, 3, 1)])
    """For images: filters, kernel size and stride of each layer."""


class ModuleSettings(NetworkSettings):
    module: Named
    """Your own `torch.nn.Module`, as "my_module:Encoder" or a table with such a `name` and its arguments."""
    action_hidden: Widths = Field(default_factory=lambda: [128, 128])
    """For a critic that values an action: units in the layers that join it with the module's features."""

    def named_code(self) -> list[str]:
        return [str(as_table(self.module))]


def is_grid(leaf: Any) -> bool:
    """Cells with channels, or a board of whole numbers. A table of floats is more likely a list."""
    is_board = len(leaf.shape) == 2 and leaf.dtype.kind != "f"
    return (len(leaf.shape) == 3 or is_board) and sorted(leaf.shape)[-2] >= SHORTEST_SIDE


def _for_parts(spaces: "Spaces") -> int:
    from rlplug import is_large_discrete

    own = (leaf for path, leaf in spaces.leaves if path in spaces.spans)
    has_structure = spaces.sets or any(is_grid(leaf) or is_large_discrete(leaf) for leaf in own)
    return 2 * bool(has_structure and spaces.can_keep_parts)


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
    yield NetworkPlugin(
        name="parts",
        summary="An encoder for each part; the default with grids, sets or a large Discrete",
        settings=PartsSettings,
        implementation="rlplug_networks.parts:Parts",
        suits=_for_parts,
    )
    yield NetworkPlugin(
        name="module",
        summary="A plain torch module of your own; the default with network.module",
        settings=ModuleSettings,
        implementation="rlplug_networks.user_module:UserModule",
    )


@hookimpl
def rlplug_memories() -> Iterator[MemoryPlugin]:
    yield MemoryPlugin(
        name="gru", summary="A gated recurrent unit", implementation="rlplug_networks.memories:Gru"
    )
    yield MemoryPlugin(
        name="lstm", summary="Long short-term memory", implementation="rlplug_networks.memories:Lstm"
    )
