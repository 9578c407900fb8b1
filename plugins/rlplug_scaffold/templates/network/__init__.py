"""Every rlplug command imports this module, so it must not import torch."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from rlplug import NetworkPlugin, NetworkSettings, hookimpl

RLPLUG_API = 1


class NewNameSettings(NetworkSettings):
    width: PositiveInt = 64
    """Units in each layer."""
    blocks: NonNegativeInt = 1
    """Residual blocks."""


@hookimpl
def rlplug_networks() -> Iterator[NetworkPlugin]:
    yield NetworkPlugin(
        name="new-name",
        summary="Residual blocks with layer normalisation",
        settings=NewNameSettings,
        implementation=f"{__name__}.network:NewName",
    )


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
