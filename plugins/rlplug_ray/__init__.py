"""Actor-learners around sharded parameter servers (Nair et al., 2015), on Ray."""

from collections.abc import Iterator

from pydantic import NonNegativeFloat, PositiveInt

from rlplug import RunnerPlugin, Settings, hookimpl

RLPLUG_API = 1


class RaySettings(Settings):
    workers: PositiveInt = 2
    """Actor-learners, each with its own environments and buffer."""
    shards: PositiveInt = 1
    """Parameter servers. Each holds an equal slice of the weights and of the optimiser."""
    address: str | None = None
    """A Ray cluster to join, such as "auto" or "10.0.0.1:6379". Default: a new one, on loopback only."""
    cores_per_worker: PositiveInt = 1
    """What each worker reserves on a cluster."""
    max_staleness: PositiveInt | None = None
    """A gradient is dropped if the servers have made more updates than this since its weights were
    fetched. Default: 4 for each worker, and at least 20."""
    outlier_deviations: NonNegativeFloat = 0
    """A gradient is dropped if its loss is this many deviations above the worker's running mean; 0 for
    never."""

    def named_code(self) -> list[str]:
        """A cluster answers with pickles, and Ray's workers import from the current folder first."""
        return [self.address or "ray"]


@hookimpl
def rlplug_runners() -> Iterator[RunnerPlugin]:
    yield RunnerPlugin(
        name="ray",
        summary="Workers on one or many machines, which send gradients to parameter servers",
        settings=RaySettings,
        implementation="rlplug_ray.runner:RayRunner",
        libraries=("ray",),
        metrics=("gradients_*", "workers_replaced"),
        trial={"runner.shards": 2},
    )
