"""Add-ons for any gradient algorithm: a reward for novelty, and image augmentation."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, NonNegativeFloat

from rlplug import AddonPlugin, Settings, hookimpl

RLPLUG_API = 1


class RndSettings(Settings):
    weight: NonNegativeFloat = 0.02
    """The usual size of the bonus, as a share of the largest reward so far, or of 1 if there was none."""
    features: Annotated[int, Field(gt=0, le=4096)] = 32
    """Outputs of the random network."""


class ShiftSettings(Settings):
    pixels: Annotated[int, Field(gt=0, le=1000)] = 4
    """The furthest that an image is moved, in each direction."""


@hookimpl
def rlplug_addons() -> Iterator[AddonPlugin]:
    yield AddonPlugin(
        name="rnd",
        summary="Rewards unfamiliar observations, by random network distillation (Burda et al., 2019)",
        settings=RndSettings,
        implementation="rlplug_addons.rnd:Rnd",
    )
    yield AddonPlugin(
        name="random-shift",
        summary="Moves each image that is learned from by a few pixels (Kostrikov et al., 2021)",
        settings=ShiftSettings,
        implementation="rlplug_addons.shift:RandomShift",
    )
