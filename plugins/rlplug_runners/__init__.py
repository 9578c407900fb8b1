"""The runners for one machine's cores, and for Lightning's ranks."""

from collections.abc import Iterator

from pydantic import Field, PositiveInt

from rlplug import RunnerPlugin, Settings, hookimpl, usable_cores

RLPLUG_API = 1


class HogwildSettings(Settings):
    workers: PositiveInt = Field(default_factory=lambda: min(usable_cores(), 16))
    """Processes that act and learn, the main one included. Default: one a core, up to 16."""


@hookimpl
def rlplug_runners() -> Iterator[RunnerPlugin]:
    yield RunnerPlugin(
        name="sync",
        summary="One learner on each Lightning rank, with averaged gradients",
        implementation="rlplug_runners.sync:SyncRunner",
        metrics=(),
    )
    yield RunnerPlugin(
        name="hogwild",
        summary="Worker processes that update shared parameters without locks",
        settings=HogwildSettings,
        implementation="rlplug_runners.hogwild:HogwildRunner",
        metrics=(),
        trial={"runner.workers": 2},
    )
