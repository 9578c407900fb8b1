"""Every rlplug command imports this module, so it must not import torch."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import PositiveInt

from rlplug import EnvironmentPlugin, EnvironmentSettings, hookimpl

RLPLUG_API = 1


class NewNameSettings(EnvironmentSettings):
    max_episode_steps: PositiveInt = 30
    """The time limit."""


def _suits(env_id: str) -> int:
    return 10 if env_id.lower() == "new-name" else 0


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield EnvironmentPlugin(
        name="new-name",
        summary="Walk to the middle of a square",
        settings=NewNameSettings,
        implementation=f"{__name__}.environment:NewName",
        suits=_suits,
        trial={"env.id": "new-name"},
    )


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
