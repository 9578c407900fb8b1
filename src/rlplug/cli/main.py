"""The `rlplug` command. Nothing here imports torch before a command needs it."""

import atexit
import errno
import gc
import json
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from rlplug.api import check_draft, given, open_run, resume_folder, run_draft, score_run
from rlplug.cli import listings
from rlplug.cli.options import CheckpointOption, PluginOption, RunArgument, SetOption, TrustOption
from rlplug.cli.video import recording
from rlplug.plugins.registry import Entry, installed
from rlplug.recipe.files import Draft, parse_assignment
from rlplug.recipe.schema import recipe_schema
from rlplug.recipe.validation import RecipeSource, read_draft
from rlplug.system.console import notice, quiet_libraries, reserve_stdout, say
from rlplug.system.errors import Stopped, TrainingError, UserError

app = typer.Typer(
    help="Train reinforcement learning agents from TOML recipes. `rlplug recipes` lists some to start with.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeArgument = Annotated[str, typer.Argument(help="A TOML file, or the name of a bundled recipe.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def _draft(recipe: RecipeSource, assignments: list[str] | None, files: list[Path] | None) -> Draft:
    for broken in installed().broken:
        notice(f"warning: {broken}")
    return read_draft(recipe, dict(map(parse_assignment, assignments or [])), "--set", plugins=files or [])


@app.command()
def run(
    recipe: RecipeArgument,
    assignments: SetOption = None,
    seed: Annotated[int | None, typer.Option(help="Short for --set run.seed=N.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one under runs/.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, if there is one. Safe to repeat.")
    ] = False,
    files: PluginOption = None,
    trust: TrustOption = False,
) -> None:
    """Train an agent, then evaluate it."""
    draft = _draft(recipe, assignments, files)
    if seed is not None:
        draft.override("run.seed", seed, "--seed")
    for name in draft.tables.keys() & draft.registry.command_tables():
        notice(f"This is one run, without the recipe's [{name}] table, which is for `rlplug {name}`.")
    run_draft(draft, out, False, resume, trust)


@app.command()
def resume(
    run: RunArgument, assignments: SetOption = None, files: PluginOption = None, trust: TrustOption = False
) -> None:
    """Continue a stopped run, or extend a finished one."""
    resume_folder(run, _draft({}, assignments, files), False, trust)


@app.command("eval")
def evaluate(
    run: RunArgument,
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: as in the run's recipe.")] = None,
    checkpoint: CheckpointOption = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Play other episodes than the run did.")] = None,
    opponent: Annotated[
        str | None, typer.Option(help="Whom to play in a game, such as random or another run.")
    ] = None,
    rule: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Your own policy, to score on the same seeds."),
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film one episode, or --episodes, as .mp4 or .gif.")
    ] = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
    files: PluginOption = None,
    trust: TrustOption = False,
) -> None:
    """Score a saved agent."""
    output = reserve_stdout() if as_json else sys.stdout
    episodes = episodes or (1 if video else None)
    options = given({"evaluation.episodes": episodes, "run.seed": seed, "evaluation.env.opponent": opponent})
    changes = {"--set": dict(map(parse_assignment, assignments or [])), "option": options}
    with quiet_libraries(), recording(video) if video else nullcontext() as on_frame:
        saved = open_run(run, checkpoint, _draft({}, None, files), trust, changes)
        score = score_run(saved, on_frame, rule)
    text = f"Evaluated return of the agent from step {saved.steps:,}: {score}"
    say(json.dumps(score.to_json() | {"steps": saved.steps}) if as_json else text, output)


@app.command()
def check(
    recipe: RecipeArgument,
    assignments: SetOption = None,
    show: Annotated[
        bool, typer.Option("--show", help="Print the recipe with every setting resolved.")
    ] = False,
    conformance: Annotated[
        bool, typer.Option("--conformance", help="Test the plugin, or the environment id, that RECIPE names.")
    ] = False,
    files: PluginOption = None,
) -> None:
    """Validate a recipe without training, or test a plugin against known answers."""
    if conformance:
        with quiet_libraries():
            from rlplug.testing.command import check_by_name

            return check_by_name(recipe, dict(map(parse_assignment, assignments or [])), files or [])
    output = reserve_stdout() if show else sys.stdout
    resolved = check_draft(_draft(recipe, assignments, files)).setup.recipe
    if show:
        print(resolved.to_toml(), file=output, flush=True)
    else:
        say(f"{recipe} is valid: {resolved.describe()}")
    return None


@app.command()
def plugins(as_json: JsonOption = False) -> None:
    """List the installed plugins and their packages."""
    print(json.dumps(listings.plugins_as_data(), indent=2) if as_json else listings.plugins())


@app.command()
def recipes() -> None:
    """List the bundled recipes."""
    print(listings.recipes())


@app.command()
def describe(
    name: Annotated[
        str | None, typer.Argument(help="A plugin, or run, evaluation or trainer. Default: all, as Markdown.")
    ] = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print a JSON Schema of recipes, for editors.")
    ] = False,
    files: PluginOption = None,
) -> None:
    """Show the settings of a plugin or a table."""
    registry = installed().including(files or [])
    if schema:
        print(json.dumps(recipe_schema(registry), indent=1))
    else:
        print(listings.describe(name, registry) if name else listings.reference(registry))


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
    except (UserError, TrainingError, Stopped, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # an environment's own, whose traceback its author needs
        if isinstance(error, Stopped):
            headline, code = f"Stopped by {signal.Signals(error.signal).name}.", 128 + error.signal
        elif isinstance(error, OSError):
            limit = ", beyond the limit on a file's size (ulimit -f)" * (error.errno == errno.EFBIG)
            headline, code = f"error: Cannot write {error.filename or 'a file'}: {error.strerror}{limit}.", 1
        else:
            headline, code = f"error: {error}", 2 if isinstance(error, UserError) else 1
        notice("\n".join([headline, *getattr(error, "__notes__", [])]))
        sys.exit(code)
