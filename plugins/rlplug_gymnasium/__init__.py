"""Any environment that Gymnasium can make."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field, PositiveInt

from rlplug import EnvironmentPlugin, EnvironmentSettings, hookimpl


class GymnasiumSettings(EnvironmentSettings):
    id: str
    """A registered id, or "my_module:MyEnv-v0" to import the module first, also from the current folder."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment."""
    max_episode_steps: PositiveInt | None = None
    """A time limit in place of the registered one."""


def _any_id(env_id: str) -> int:
    return 1


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield EnvironmentPlugin(
        name="gymnasium",
        summary="Any Gymnasium environment",
        settings=GymnasiumSettings,
        implementation="rlplug_gymnasium.environment:GymnasiumSource",
        suits=_any_id,
    )
