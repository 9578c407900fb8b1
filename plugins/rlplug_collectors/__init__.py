"""Ways to step environments with a policy."""

from collections.abc import Iterator

from rlplug import CollectorPlugin, hookimpl

RLPLUG_API = 1


@hookimpl
def rlplug_collectors() -> Iterator[CollectorPlugin]:
    yield CollectorPlugin(
        name="vector",
        summary="Runs the recorded policy, and writes each step into one preallocated segment",
        implementation="rlplug_collectors.vector:VectorCollector",
    )
    yield CollectorPlugin(
        name="torchrl",
        summary="TorchRL's own Collector, with the policy as plain PyTorch",
        implementation="rlplug_collectors.stock:TorchRLCollector",
    )
