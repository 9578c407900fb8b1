"""The figures."""

import io
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rlplug import printable
from rlplug_report.comparison import Cell, Comparison
from rlplug_report.runs import Run
from rlplug_report.statistics import band

POINTS, MOST_RINGS = 60, 25
RINGS: dict[str, Any] = {"marker": "o", "markersize": 4, "markerfacecolor": "white", "linewidth": 0}
RANDOM: dict[str, Any] = {"color": "#888888", "linestyle": ":", "linewidth": 1.2}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"]
DASHES = ["-", "--", ":", "-."]
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name is a $
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "grid.color": "#e6e6e6",
    "svg.hashsalt": "rlplug",
}
NAMES = {"episode_return": "training return", "eval_return": "evaluated return"}


def draw(comparison: Comparison, tasks: list[str], kind: str) -> bytes:
    """A row for each task: curves by steps and by time, and the final scores."""
    styles, key = _styles(comparison), _numeric_key(comparison)
    labels = [
        label for label in styles if any(it.group == label and it.task in tasks for it in comparison.cells)
    ]
    labels = labels[:60]
    columns = max(1, min(len(labels) + 2, 120 // (max(16, *map(len, labels)) + 8)))
    with rc_context(STYLE):
        height = 3.1 * len(tasks) + 0.3 + 0.22 * -(-(len(labels) + 2) // columns)
        figure = Figure((11.5, height), dpi=130, layout="constrained")
        rows: Any = figure.subplots(len(tasks), 3, squeeze=False, width_ratios=[4, 4, 2.6])
        for task, (by_steps, by_time, scores) in zip(tasks, rows, strict=True):
            cells = [cell for cell in comparison.cells if cell.task == task]
            by_time.sharey(by_steps)
            by_steps.set_title(textwrap.shorten(task, 60, placeholder="...") if " " in task else task[:60])
            _curves(by_steps, cells, "steps", styles)
            _curves(by_time, cells, "seconds", styles)
            _scores(scores, cells, styles, key)
            scores.set_ylabel(printable(f"final {comparison.metric or 'evaluated return'}"))
        handles = [Line2D([], [], linewidth=2.5, **styles[label]) for label in labels]
        # matplotlib leaves out a label that begins with an underscore.
        names = [f" {label[:110]}" for label in labels]
        shown = [run for cell in comparison.cells if cell.task in tasks for run in cell.runs]
        for name, style, is_drawn in (
            (
                "evaluated return",
                RINGS | {"color": "#555555"},
                any(len(it.evaluations["steps"]) for it in shown),
            ),
            ("random policy", RANDOM, any(it.random_score is not None for it in shown)),
        ):
            handles, names = handles + [Line2D([], [], **style)] * is_drawn, names + [f" {name}"] * is_drawn
        figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
        figure.savefig(file := io.BytesIO(), format=kind, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def _numeric_key(comparison: Comparison) -> str | None:
    """The one number that the groups differ in, if there is one."""
    key = next(iter(comparison.keys), "")
    is_number = all(type(run.settings.get(key)) in (int, float) for run in comparison.runs)
    return key if len(comparison.keys) == 1 and is_number and len(comparison.groups) > 3 else None


def _styles(comparison: Comparison) -> dict[str, dict[str, Any]]:
    labels = list(comparison.groups)
    if _numeric_key(comparison):
        shades = colormaps["viridis"](np.linspace(0, 0.9, len(labels)))
        return {label: {"color": shade} for label, shade in zip(labels, shades, strict=True)}
    count = len(COLOURS)
    return {
        it: {"color": COLOURS[at % count], "linestyle": DASHES[at // count % 4]}
        for at, it in enumerate(labels)
    }


def _curves(axes: Any, cells: list[Cell], axis: str, styles: dict[str, Any]) -> None:
    metrics = set()
    for cell in cells:
        for run in [run for run in cell.runs if run.status == "failed" and len(run.values)]:
            grid = np.linspace(run.axes[axis][0], run.axes[axis][-1], min(POINTS, len(run.values)))
            axes.plot(grid, run.curve(axis, grid), linewidth=0.6, alpha=0.7, **styles[cell.group])
            metrics.add(NAMES.get(run.metric, run.metric))
        if runs := [run for run in cell.runs if run.status != "failed" and len(run.values)]:
            metrics |= {NAMES.get(run.metric, run.metric) for run in runs}
            # No further than the runs that are cut short have come: their last values say nothing of later.
            ends = [run.axes[axis][-1] for run in runs]
            open_ends = [
                end for run, end in zip(runs, ends, strict=True) if run.status in ("unfinished", "stopped")
            ]
            first, last = min(run.axes[axis][0] for run in runs), max(ends)
            grid = np.linspace(first, last, min(POINTS, max(len(run.values) for run in runs)))
            curves = np.array([run.curve(axis, grid) for run in runs])
            is_whole = grid <= min(open_ends, default=np.inf)
            style = styles[cell.group] | {"marker": "o" if len(grid) < 3 else None}
            axes.plot(grid[is_whole], curves.mean(0)[is_whole], linewidth=1.7, **style)
            _evaluations(axes, runs, axis, style["color"])
            for curve, end in zip(curves, ends, strict=True) if not is_whole.all() else ():
                axes.plot(grid[grid <= end], curve[grid <= end], linewidth=0.6, alpha=0.7, **style)
            if len(runs) > 1:
                axes.fill_between(
                    grid, *band(curves), is_whole, color=style["color"], alpha=0.16, linewidth=0
                )
    if not metrics:
        axes.text(0.5, 0.5, "nothing logged", ha="center", transform=axes.transAxes, color="#777777")
    axes.set_xlim(left=0)
    axes.set_xlabel("steps" if axis == "steps" else "seconds of training")
    if axis == "steps":
        has_rings = any(len(run.evaluations["steps"]) for cell in cells for run in cell.runs)
        axes.set_ylabel(
            "training and evaluated return" if has_rings else printable(" or ".join(sorted(metrics)))
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _evaluations(axes: Any, runs: list[Run], axis: str, colour: Any) -> None:
    """Exploration holds the training return down, so the agent may be far better than that curve."""
    if curves := [run.evaluations for run in runs if len(run.evaluations[axis])]:
        places = max((it[axis] for it in curves), key=lambda it: it[-1])
        places = places[::-1][:: -(-len(places) // MOST_RINGS)]
        means = np.mean([np.interp(places, it[axis], it["eval_return"]) for it in curves], 0)
        axes.plot(places, means, color=colour, **RINGS)


def _scores(axes: Any, cells: list[Cell], styles: dict[str, Any], key: str | None) -> None:
    places = [cell.runs[0].settings[key] if key else at for at, cell in enumerate(cells)]
    for place, cell in zip(places, cells, strict=True):
        if (estimate := cell.estimate) is not None:
            colour = styles[cell.group]["color"]
            axes.plot([place] * len(cell.scores), cell.scores, ".", color=colour, alpha=0.45)
            axes.plot([place] * 2, [estimate.low, estimate.high], color=colour, linewidth=1.5)
            axes.plot(place, estimate.value, "D", color=colour, markersize=6)
    if randoms := [run.random_score for cell in cells for run in cell.runs if run.random_score is not None]:
        axes.axhline(np.mean(randoms), **RANDOM)
    if key is None:
        axes.set(xticks=[], xlim=(-0.7, len(cells) - 0.3), xlabel="seeds, IQM and its interval")
    else:
        is_wide = min(places) > 0 and max(places) > 20 * min(places)
        axes.set(xlabel=key.rpartition(".")[2], xscale="log" if is_wide else "linear")
        if is_wide:
            axes.xaxis.set_major_formatter("{x:g}")
