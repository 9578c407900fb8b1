"""Every rlplug command imports this module, so it must not import torch."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import NonNegativeFloat

from rlplug import AddonPlugin, Settings, hookimpl

RLPLUG_API = 1


class NewNameSettings(Settings):
    weight: NonNegativeFloat = 0.1
    """The largest reward that a surprise earns, in the environment's units."""


@hookimpl
def rlplug_addons() -> Iterator[AddonPlugin]:
    yield AddonPlugin(
        name="new-name",
        summary="Rewards steps whose outcome a small model fails to predict",
        settings=NewNameSettings,
        implementation=f"{__name__}.addon:NewName",
    )


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
