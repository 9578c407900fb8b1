"""`rlplug report`, and the advisor that says why a run may not be learning."""

from collections.abc import Iterator

from rlplug import AdvisorPlugin, CommandPlugin, hookimpl

RLPLUG_API = 1


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="report",
        summary="Compare runs in a table and an HTML page.",
        implementation="rlplug_report.command:command",
    )


@hookimpl
def rlplug_advisors() -> Iterator[AdvisorPlugin]:
    yield AdvisorPlugin(
        name="symptoms",
        summary="Common reasons for not learning, from the metrics",
        implementation="rlplug_report.symptoms:diagnose",
    )
