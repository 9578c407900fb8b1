"""The `rlplug` command. Nothing here imports torch before a command needs it."""

import atexit
import gc
import json
import signal
import sys
from contextlib import closing, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rlplug import listings
from rlplug.api import run_draft
from rlplug.console import notice, quiet_libraries, reserve_stdout
from rlplug.errors import Stopped, TrainingError, UserError
from rlplug.recipe.files import Draft, parse_assignment
from rlplug.recipe.validation import check_processes, read_draft, validate
from rlplug.registry import Entry, installed
from rlplug.run_folder import find_checkpoint

app = typer.Typer(
    help="Train reinforcement learning agents from TOML recipes. `rlplug recipes` lists some to start with.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeArgument = Annotated[str, typer.Argument(help="A TOML file, or the name of a bundled recipe.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as run.steps=1e6."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


class Checkpoint(StrEnum):
    best = "best"
    latest = "latest"


def _draft(recipe: str, assignments: list[str] | None) -> Draft:
    for broken in installed().broken:
        notice(f"warning: {broken}")
    return read_draft(recipe, dict(map(parse_assignment, assignments or [])), "--set")


@app.command()
def run(
    recipe: RecipeArgument,
    assignments: SetOption = None,
    seed: Annotated[int | None, typer.Option(help="Short for --set run.seed=N.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one under runs/.")] = None,
) -> None:
    """Train an agent, then evaluate it."""
    draft = _draft(recipe, assignments)
    if seed is not None:
        draft.override("run.seed", seed, "--seed")
    run_draft(draft, out, quiet=False)


@app.command("eval")
def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: as in the run's recipe.")] = None,
    checkpoint: Annotated[
        Checkpoint | None, typer.Option(case_sensitive=False, help="Default: best.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Play other episodes than the run did.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Score a saved agent."""
    output = reserve_stdout() if as_json else sys.stdout
    find_checkpoint(run, checkpoint)  # fails before torch is imported
    with quiet_libraries():
        from rlplug.saved import SavedAgent

        saved = SavedAgent(run, checkpoint)
        score = saved.evaluate(None, episodes, seed)
    text = f"Evaluated return of the agent from step {saved.steps:,}: {score}"
    print(json.dumps(score.to_json() | {"steps": saved.steps}) if as_json else text, file=output, flush=True)


@app.command()
def check(
    recipe: RecipeArgument,
    assignments: SetOption = None,
    show: Annotated[
        bool, typer.Option("--show", help="Print the recipe with every setting resolved.")
    ] = False,
) -> None:
    """Validate a recipe without training."""
    output = reserve_stdout() if show else sys.stdout
    draft = _draft(recipe, assignments)
    check_processes(validate(draft), draft)
    with quiet_libraries():
        from rlplug.job import prepare

        with closing(prepare(draft)) as job:
            resolved = job.setup.recipe
    print(
        resolved.to_toml() if show else f"{recipe} is valid: {resolved.describe()}", file=output, flush=True
    )


@app.command()
def plugins(as_json: JsonOption = False) -> None:
    """List the installed plugins and their packages."""
    print(json.dumps(listings.plugins_as_data(), indent=2) if as_json else listings.plugins())


@app.command()
def recipes() -> None:
    """List the bundled recipes."""
    print(listings.recipes())


@app.command()
def describe(name: Annotated[str, typer.Argument(help="A plugin, or run, evaluation or trainer.")]) -> None:
    """Show the settings of a plugin or a table."""
    print(listings.describe(name))


def _add_command(entry: Entry) -> None:
    """Adds a plugin's command without importing it: it parses its own arguments once it is called."""
    name = entry.plugin.name
    if name in {command.name or command.callback.__name__ for command in OWN_COMMANDS if command.callback}:
        notice(f"warning: The command {name!r} of package {entry.package} is ignored: rlplug has its own.")
        return
    passing: Any = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

    @app.command(name, help=entry.plugin.summary, context_settings=passing)
    def call(context: typer.Context) -> None:
        own = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        own.command()(installed().find("command", name).plugin.load())
        own(context.args, prog_name=f"rlplug {name}")


OWN_COMMANDS = list(app.registered_commands)


def main() -> None:
    # Searching torch's million objects for cycles, while importing and on exit, would take seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with redirect_stdout(sys.stderr):  # a plugin that prints when imported must not spoil --json
        commands = installed().of_kind("command")
    for entry in commands:
        _add_command(entry)
    try:
        app(prog_name="rlplug")
    except (UserError, TrainingError, Stopped) as error:
        if isinstance(error, Stopped):
            headline, code = f"Stopped by {signal.Signals(error.signal).name}.", 128 + error.signal
        else:
            headline, code = f"error: {error}", 2 if isinstance(error, UserError) else 1
        notice("\n".join([headline, *getattr(error, "__notes__", [])]))
        sys.exit(code)
