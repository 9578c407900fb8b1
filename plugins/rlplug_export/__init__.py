"""`rlplug export`: a policy as a file that runs without rlplug."""

from collections.abc import Iterator

from rlplug import CommandPlugin, hookimpl

RLPLUG_API = 1


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="export",
        summary="Write a policy as an ONNX or torch.export file.",
        implementation="rlplug_export.command:export",
    )
