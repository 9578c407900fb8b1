"""Recorded play: Minari data sets, logs in CSV or Parquet, and `rlplug record`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from rlplug import (
    NO_ENVIRONMENT,
    CommandPlugin,
    DataPlugin,
    DataSettings,
    EnvironmentPlugin,
    EnvironmentSettings,
    hookimpl,
)

RLPLUG_API = 1

LOG_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
Names = str | Annotated[list[str], Field(min_length=1)]


class LogSettings(DataSettings):
    observation: Names | dict[str, Names] | None = None
    """Its columns or, for a Dict, those of each part. Default: obs_0, obs_1 and so on, or parts' names."""
    next_observation: Names | dict[str, Names] | None = None
    """Default: the same names after "next_", if the log has them."""
    action: Names | dict[str, Names] | None = None
    """Default: action, or action_0, action_1 and so on."""
    reward: str | None = None
    """Default: reward."""
    episode: str | None = None
    """The column that tells episodes apart. Default: episode or episode_id."""
    step: str | None = None
    """The column that orders an episode's rows. Default: step, t, time or timestamp."""
    terminated: str | None = None
    """The column that is true at a real end. Default: terminated or terminal."""
    truncated: str | None = None
    """The column that is true where a time limit has cut an episode. Default: truncated or timeout."""
    actions: Literal["discrete", "continuous"] | list[str] | None = None
    """Without an environment: the kind of action. Default: discrete if they are up to 32 whole numbers.
    A list gives the names that the column has for the actions 0, 1 and so on."""


@hookimpl
def rlplug_datasets() -> Iterator[DataPlugin]:
    yield DataPlugin(
        name="minari",
        summary="A Minari data set, by its folder or its id",
        settings=DataSettings,
        implementation="rlplug_data.minari_sets:MinariSource",
        suits=_any_path,
    )
    yield DataPlugin(
        name="log",
        summary="A CSV or Parquet file with a row for each step",
        settings=LogSettings,
        implementation="rlplug_data.logs:LogSource",
        suits=_table_file,
    )


def _any_path(path: str) -> int:
    return 1


def _table_file(path: str) -> int:
    return 2 * path.lower().endswith(LOG_SUFFIXES)


def _no_environment(env_id: str) -> int:
    return 100 * (env_id == NO_ENVIRONMENT)


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield EnvironmentPlugin(
        name="absent",
        summary="Stands in where a run has only its data",
        settings=EnvironmentSettings,
        implementation="rlplug_data.absent:AbsentSource",
        suits=_no_environment,
        metrics=(),
    )


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="record",
        summary="Write the play of an agent or a rule as a Minari data set",
        implementation="rlplug_data.record:record",
    )
