"""`rlplug sweep`: many runs of one recipe."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from rlplug import CommandPlugin, Settings, hookimpl

RLPLUG_API = 1

MOST_RUNS = 10_000


class Range(Settings):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("low should be below high and, with log, above 0")
        return self


class SweepSettings(Settings):
    seeds: (
        Annotated[int, Field(gt=0, le=MOST_RUNS)] | Annotated[list[NonNegativeInt], Field(min_length=1)]
    ) = 1
    """How many seeds, from `run.seed` on, or a list of them."""
    grid: dict[str, Any] = Field(default_factory=dict)
    """A list of values for each key, as in `algorithm.lr = [1e-3, 3e-4]`. Every combination is run."""
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Named tables of settings that change together. Each is run with the whole grid."""
    search: dict[str, Any] = Field(default_factory=dict)
    """For Optuna: a list of choices for each key, or `{ low = 1e-4, high = 1e-2, log = true }`."""
    trials: Annotated[int, Field(gt=0, le=MOST_RUNS)] = 20
    """Settings that a search tries, each on all the seeds."""
    prune: bool = True
    """A search stops a trial whose evaluations are below the median of those before it."""
    startup_trials: PositiveInt = 5
    """Trials that are drawn at random, and never pruned."""
    metric: str | None = None
    """The column of metrics.csv that the report shows. Default: the return."""

    @field_validator("grid")
    @classmethod
    def _holds_lists(cls, grid: dict[str, Any]) -> dict[str, Any]:
        return {key: _choices(key, values) for key, values in dotted(grid).items()}

    @field_validator("search")
    @classmethod
    def _holds_lists_or_ranges(cls, search: dict[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, values in dotted(search, leaf="low").items():
            try:
                found[key] = Range(**values) if isinstance(values, Mapping) else _choices(key, values)
            except ValueError as error:
                cause = error.errors()[0]["msg"] if hasattr(error, "errors") else error
                raise ValueError(f"{key}: {cause}") from None
        return found

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.search and (self.grid or self.variants):
            raise ValueError("has a search, or a grid and variants, and not both")
        if self.search and self.metric:
            raise ValueError("has a metric, and a search goes by evaluation.metric. Set that")
        if "run.seed" in (
            *self.grid,
            *self.search,
            *(key for it in self.variants.values() for key in dotted(it)),
        ):
            raise ValueError("varies run.seed through `seeds`")
        return self


def dotted(tables: Mapping[str, Any], leaf: str | None = None, prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys. One that has the key `leaf` is a value."""
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        parts = f"{prefix}{name}".split(".")
        key = ".".join([*map(str.lower, parts[:2]), *parts[2:]])
        is_table = isinstance(value, Mapping) and value and leaf not in value
        flat |= dotted(value, leaf, f"{key}.") if is_table else {key: value}
    return flat


def _choices(key: str, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise ValueError(f"{key} should have a list of values, not {values!r}")
    return values


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="sweep",
        summary="Run a recipe over seeds, a grid or a search",
        settings=SweepSettings,
        implementation="rlplug_sweep.command:sweep",
    )
