import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from rlplug import PluginOption, SetOption, TrainingError, UserError, parse_assignment, read_recipe, say
from rlplug_report.command import report
from rlplug_sweep import MOST_RUNS, SweepSettings, dotted
from rlplug_sweep.grids import folder_name, of_runs, run_grid
from rlplug_sweep.pool import Pool
from rlplug_sweep.sweeper import Sweeper


def sweep(
    recipe: Annotated[str, typer.Argument(help="A TOML file, or the name of a bundled recipe.")],
    seeds: Annotated[str | None, typer.Option(help="How many, or which: 1,2,5 or 1-10.")] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Run each of these values, in every combination."),
    ] = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="KEY=LOW:HIGH[:log]", help="Let Optuna choose. Also KEY=A,B.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Settings that a search tries. Default: 20.")] = None,
    assignments: SetOption = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at a time. Default: as many as fit.")] = None,
    out: Annotated[Path | None, typer.Option(help="Default: under runs/, named by the settings.")] = None,
    drop_buffers: Annotated[
        bool,
        typer.Option("--drop-buffers", help="Delete each finished run's buffer. It cannot be extended then."),
    ] = False,
    files: PluginOption = None,
) -> None:
    """Run a recipe over seeds, a grid or a search, and report. The same command goes on after a stop."""
    overrides = dict(map(parse_assignment, assignments or []))
    options = {"seeds": None if seeds is None else _seeds(seeds), "trials": trials}
    overrides |= {f"sweep.{key}": value for key, value in options.items() if value is not None}
    for name, texts in (("grid", grid), ("search", search)):
        overrides |= {f"sweep.{name}": dict(_values(name, text) for text in texts)} if texts else {}
    tables = read_recipe(recipe, overrides, plugins=files or [])
    settings = _without(tables["sweep"], set(dotted(overrides)))
    base = of_runs(tables)
    checksum = hashlib.sha256(
        json.dumps([dotted(base), settings.search], default=str, sort_keys=True).encode()
    )
    folder = out or Path("runs", f"sweep-{folder_name(Path(recipe).stem)}-{checksum.hexdigest()[:6]}")
    if (folder / "recipe.toml").exists():
        raise UserError(f"{folder} holds a single run. Choose another --out.")
    sweeper = Sweeper(folder, Pool(jobs, [file.resolve() for file in files or []]), drop_buffers)
    if settings.search:
        from rlplug_sweep.search import Search

        Search(sweeper, base, settings).run()
    else:
        run_grid(
            sweeper,
            base,
            settings,
            {key: it for key, it in dotted(overrides).items() if key == "run.target_return"},
        )
        if begun := [job.folder for job in sweeper.outcomes if (job.folder / "recipe.toml").exists()]:
            say()
            varied = {*settings.grid, *(key for variant in settings.variants.values() for key in variant)}
            report(begun, metric=settings.metric, page=folder / "report.html", varied=varied)
    if failed := [job.name for job, outcome in sweeper.outcomes.items() if outcome == "failed"]:
        raise TrainingError(f"{len(failed)} of {sweeper.total} runs failed: {', '.join(failed[:10])}")


def _without(settings: SweepSettings, fixed: set[str]) -> SweepSettings:
    """What --set has fixed is no longer varied."""

    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key not in fixed}

    variants = {name: kept(dotted(table)) for name, table in settings.variants.items()}
    return settings.model_copy(
        update={"grid": kept(settings.grid), "search": kept(settings.search), "variants": variants}
    )


def _seeds(text: str) -> Any:
    if span := re.fullmatch(r"\s*(\d+)\s*(?:-|\.\.)\s*(\d+)\s*", text):
        if not 0 <= int(span[2]) - int(span[1]) < MOST_RUNS:
            raise UserError(f"--seeds {text}: should rise, over at most {MOST_RUNS:,} seeds.")
        return list(range(int(span[1]), int(span[2]) + 1))
    return parse_assignment(f"seeds=[{text}]" if "," in text and "[" not in text else f"seeds={text}")[1]


def _values(option: str, text: str) -> tuple[str, Any]:
    key, equals, values = (part.strip() for part in text.partition("="))
    if not equals or not values:
        raise UserError(f"--{option} {text}: expected KEY=A,B, such as algorithm.lr=1e-3,3e-4")
    if option == "search" and (
        span := re.fullmatch(r"([-+\d._eE]+):([-+\d._eE]+)(:log)?", values, re.IGNORECASE)
    ):
        low, high = (parse_assignment(f"end={span[at]}")[1] for at in (1, 2))
        return key, {"low": low, "high": high, "log": bool(span[3])}
    listed = parse_assignment(f"values=[{values}]")[1]
    return key, listed if isinstance(listed, list) else [
        parse_assignment(f"it={it}")[1] for it in values.split(",")
    ]
