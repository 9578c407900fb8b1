from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from rlplug import (
    CheckpointOption,
    PluginOption,
    SetOption,
    TrustOption,
    UserError,
    parse_assignment,
    play,
    say,
)


def record(
    run: Annotated[
        str, typer.Argument(help="A run folder, or a rule as MODULE:FUNCTION together with --env.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new data set's folder.")],
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    rule: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Plays in the run's environment, in its agent's place."),
    ] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="Short for --set env.id=ID.")] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample actions, rather than take the best.")
    ] = False,
    epsilon: Annotated[float, typer.Option(min=0, max=1, help="The share of random actions.")] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**30)] = 0,
    checkpoint: CheckpointOption = None,
    assignments: SetOption = None,
    files: PluginOption = None,
    trust: TrustOption = False,
) -> None:
    """Write the play of an agent or a rule as a Minari data set, with raw observations."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and nothing is overwritten. Choose another --out.")
    overrides = dict(map(parse_assignment, assignments or [])) | ({"env.id": env} if env else {})
    is_rule = ":" in run and not Path(run).exists()
    if is_rule and "env.id" not in overrides:
        raise UserError(f"The rule {run} needs an environment to play in. Name it with --env.")
    from rlplug_data.minari_sets import write

    options: Any = {"checkpoint": checkpoint, "overrides": overrides, "plugins": files or [], "trust": trust}
    manner: Any = {"seed": seed, "deterministic": not sample, "epsilon": epsilon}
    played = play(None if is_rule else run, episodes, rule=run if is_rule else rule, **manner, **options)
    try:
        (folder := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}") from None
    with TemporaryDirectory(dir=folder.parent) as unfinished:
        returns = write(Path(unfinished), folder.name, played)
        folder.mkdir(exist_ok=True)
        Path(unfinished, "data").rename(folder / "data")
    say(f"Wrote {len(returns):,} episodes with a mean return of {fmean(returns):,.2f} to {out}")
