"""`rlplug new`."""

from collections.abc import Iterator

from rlplug import CommandPlugin, hookimpl

RLPLUG_API = 1


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="new",
        summary="Write a plugin package that is ready to publish.",
        implementation="rlplug_scaffold.command:new",
    )
