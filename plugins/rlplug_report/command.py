from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from rlplug import UserError, notice, require_output, say, suggest, wrapped
from rlplug_report.comparison import Comparison
from rlplug_report.runs import Run, find_runs
from rlplug_report.tables import spreadsheet, summaries

KINDS = (".html", ".png", ".svg", ".csv")
MOST_TASKS_IN_A_FIGURE = 60
NEEDS_EXTRA = "Plots need the report extra. Run: pip install matplotlib"


def command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders with runs below them.")
    ],
    out: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Ending in .html, .png, .svg or .csv; may repeat. Default: report.html."
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="A column of metrics.csv to show. Default: the return.")
    ] = None,
) -> None:
    """Compare runs, grouped by the settings that differ. They may still be training."""
    report(runs, out or (), metric, None if out else Path("report.html"))


def report(
    folders: list[Path],
    out: Sequence[Path] = (),
    metric: str | None = None,
    page: Path | None = None,
    varied: Collection[str] = (),
) -> None:
    """Prints the tables and writes `out`. `page` needs no extra, and replaces only an earlier report.

    The keys in `varied` make groups even if they are of a kind that is passed over.
    """
    for path in out:
        require_output("--out", path, KINDS)
        if path.name.lower() == "metrics.csv":
            raise UserError(f"--out {path}: that name is for a run's own metrics.")
        if path.suffix.lower() != ".csv" and not find_spec("matplotlib"):
            raise UserError(NEEDS_EXTRA)
    runs = _read(found := find_runs(folders), metric)
    if (
        metric is None
        and len(columns := {run.score_column for run in runs}) == 1
        and columns != {"eval_return"}
    ):
        runs = _read(found, metric := columns.pop())
    comparison = Comparison(runs, metric, varied)
    say("\n\n".join(map(str, summaries(comparison))))
    for cell, count, text in comparison.findings:
        line = f"{cell.task}, {cell.group} ({count} of {len(cell.runs)} runs). {text}"
        say(f"\n{wrapped(line)}")
    say()
    if page is not None and not find_spec("matplotlib"):
        notice(f"No page was written. {NEEDS_EXTRA}")
    elif page is not None:
        from rlplug_report.page import OPENING

        if page.exists() and (page.is_dir() or not page.read_bytes().startswith(OPENING.encode())):
            raise UserError(f"{page} is not an earlier report, so it is kept. Name another file with --out.")
        out = [*out, page]
    for path in out:
        content = _render(comparison, path.suffix.lower())
        try:
            path.write_bytes(content)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from None
        say(f"Wrote {path}")


def _read(folders: list[Path], metric: str | None) -> list[Run]:
    runs, faults = [], []
    for folder in folders:
        try:
            runs.append(Run(folder, metric))
        except UserError as error:
            faults.append(error)
    if not runs:
        raise faults[0]
    for fault in faults:
        notice(f"warning: left out: {fault}")
    columns = {name for run in runs for name in run.columns}
    if metric and columns and metric.lower() not in map(str.lower, columns):
        raise UserError(f"--metric {metric}: no run has logged it. {suggest(metric, columns, listed=40)}")
    return runs


def _render(comparison: Comparison, kind: str) -> bytes:
    if kind == ".csv":
        return spreadsheet(comparison)
    from rlplug_report.page import page
    from rlplug_report.plots import draw

    if kind != ".html" and len(comparison.tasks) > MOST_TASKS_IN_A_FIGURE:
        raise UserError(f"One figure holds up to {MOST_TASKS_IN_A_FIGURE} tasks. A page has no limit.")
    return page(comparison) if kind == ".html" else draw(comparison, list(comparison.tasks), kind[1:])
