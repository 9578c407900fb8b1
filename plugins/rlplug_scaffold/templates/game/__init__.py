"""Every rlplug command imports this module, so it must not import torch."""

from collections.abc import Iterator
from pathlib import Path

from rlplug import EnvironmentPlugin, hookimpl
from rlplug_search import game_plugin

RLPLUG_API = 1


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield game_plugin("new-name", "Whoever takes the last stone wins", f"{__name__}.game:NewName")


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
