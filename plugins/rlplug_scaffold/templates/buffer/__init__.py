"""Every rlplug command imports this module, so it must not import torch."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import NonNegativeInt

from rlplug import BufferPlugin, hookimpl
from rlplug_buffers import UniformSettings

RLPLUG_API = 1


class NewNameSettings(UniformSettings):
    newest: NonNegativeInt = 4
    """How many of the latest transitions are in every batch."""


@hookimpl
def rlplug_buffers() -> Iterator[BufferPlugin]:
    yield BufferPlugin(
        name="new-name",
        summary="Uniform replay that always includes the latest transitions",
        settings=NewNameSettings,
        implementation=f"{__name__}.buffer:NewName",
    )


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
