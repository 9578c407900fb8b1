"""Every rlplug command imports this module, so it must not import torch."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import PositiveInt

from rlplug import AlgorithmPlugin, Fraction, hookimpl
from rlplug_buffers import ReplaySettings

RLPLUG_API = 1


class NewNameSettings(ReplaySettings):
    target_rate: Fraction = 0.02
    """The share of the way that the target network moves toward the online one, at each update."""
    exploration_steps: PositiveInt = 10_000
    """Steps over which the chance of a random action falls from 1 to 0.05."""


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    yield AlgorithmPlugin(
        name="new-name",
        summary="Double Q-learning with a target network that trails",
        settings=NewNameSettings,
        implementation=f"{__name__}.algorithm:NewName",
        actions=("discrete",),
        defaults={
            "network": {"activation": "relu"},
            "buffer": {"name": "uniform"},
            "runner": {"name": "sync"},
        },
    )


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
