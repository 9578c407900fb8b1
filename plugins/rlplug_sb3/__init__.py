"""`rlplug import`, and the network that holds a Stable-Baselines3 model's layers."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from rlplug import CommandPlugin, Named, NetworkPlugin, NetworkSettings, Widths, as_table, hookimpl

RLPLUG_API = 1


class Sb3Settings(NetworkSettings):
    hidden: Widths = Field(default_factory=lambda: [64, 64])
    """Units in each layer after the features."""
    activation: Annotated[str, Field(pattern=r"^[A-Z]\w*$")] = "Tanh"
    """A class in `torch.nn.modules.activation`."""
    cnn_features: PositiveInt | None = None
    """Outputs of each image's Nature CNN. Without it, images are flattened."""
    extractor: Named | None = None
    """A features extractor of your own, in place of both."""
    scales_images: bool = True
    """Divide images by 255."""
    standardised: list[str] = Field(default_factory=list)
    """The parts that have the fixed statistics of a `VecNormalize`."""
    clip: PositiveFloat = 10
    """The limit of a standardised number."""

    def named_code(self) -> list[str]:
        return [str(as_table(self.extractor))] if self.extractor else []


@hookimpl
def rlplug_networks() -> Iterator[NetworkPlugin]:
    yield NetworkPlugin(
        name="sb3",
        summary="The layers of an imported Stable-Baselines3 model",
        settings=Sb3Settings,
        implementation="rlplug_sb3.network:Sb3Network",
    )


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="import",
        summary="Make a run folder of a Stable-Baselines3 model",
        implementation="rlplug_sb3.command:import_model",
    )
