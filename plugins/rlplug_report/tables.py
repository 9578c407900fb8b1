"""A comparison as tables of text, for the terminal, the page and a spreadsheet."""

import csv
import io
from statistics import median
from typing import Any, NamedTuple

from rlplug import as_text, printable
from rlplug_report.comparison import Comparison, differing, show
from rlplug_report.statistics import Estimate


class Table(NamedTuple):
    title: str
    note: str
    head: list[str]
    rows: list[list[str]]
    numbers: tuple[int, ...] = ()
    """The columns to align on the right."""

    def __str__(self) -> str:
        lines = [self.head, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = (
            "  ".join(
                (cell.rjust if at in self.numbers else cell.ljust)(widths[at]) for at, cell in enumerate(line)
            )
            for line in lines
        )
        return "\n".join([self.title, *map(str.rstrip, aligned)])


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if abs(value) < 10 else f"{value:,.1f}"


def _cells(estimate: Estimate | None) -> list[str]:
    if estimate is None:
        return ["", ""]
    return [
        number(estimate.value),
        "" if estimate.low is None else f"{number(estimate.low)} to {number(estimate.high)}",
    ]


def summaries(comparison: Comparison) -> list[Table]:
    what = (
        f"the mean of {comparison.metric} over a run's last tenth"
        if comparison.metric and not comparison.metric == comparison.runs[0].score_column != "eval_return"
        else "a run's final evaluation or, if it has not finished, its latest"
    )
    rows = [
        [
            cell.task,
            cell.group,
            str(len(cell.scores)) + f" of {len(cell.runs)}" * (len(cell.scores) < len(cell.runs)),
            *_cells(cell.estimate),
            f"{median(run.steps for run in cell.runs):,.0f}",
            f"{median(run.seconds for run in cell.runs):,.0f}",
            "; ".join(cell.flags),
        ]
        for cell in comparison.cells
    ]
    head = ["Task", "Group", "Seeds", "IQM", "95% interval", "Steps", "Seconds", "Flags"]
    width = len(head) - (not any(row[-1] for row in rows))
    note = (
        f"A score is {what}; a failed run has none. IQM is the interquartile mean over seeds, with a "
        "bootstrap interval, which is too narrow under some 10 seeds. Steps and seconds are medians."
    )
    tables = [
        Table(
            f"Scores: {comparison.metric or 'evaluated return'}",
            note,
            head[:width],
            [row[:width] for row in rows],
            (2, 3, 4, 5, 6),
        )
    ]
    if comparison.overall:
        scale = (
            "random play to a human's"
            if comparison.is_atari
            else "the lowest that any run had on a task to the highest"
        )
        note = f"0 to 100 is from {scale}. Tasks weigh the same, and seeds are resampled within each."
        rows = [[label, *_cells(it)] for label, it in comparison.overall.items()]
        tables.append(
            Table(
                f"Across {len(comparison.tasks)} tasks, in percent",
                note,
                ["Group", "IQM", "95% interval"],
                rows,
                (1, 2),
            )
        )
    if comparison.human_normalised:
        rows = [
            [name, str(games), number(mean), number(middle)]
            for name, games, mean, middle in comparison.human_normalised
        ]
        note = (
            "The papers' figures are for the same games, after 200 million frames or more, without sticky "
            "actions, and from no-op starts unless it says otherwise."
        )
        tables.append(
            Table(
                "Human-normalised scores, in percent",
                note,
                ["Agent", "Games", "Mean", "Median"],
                rows,
                (1, 2, 3),
            )
        )
    return tables


def details(comparison: Comparison) -> list[Table]:
    groups, runs = comparison.groups, comparison.runs
    rows = [
        [
            key,
            *(", ".join(dict.fromkeys(show(it.settings.get(key)) for it in own)) for own in groups.values()),
        ]
        for key in comparison.differences
    ]
    tables = (
        [Table("Settings that differ", "", ["Setting", *groups], rows)] if rows and len(groups) <= 12 else []
    )
    rows = [
        [
            cell.task,
            cell.group,
            show(run.settings.get("run.seed")),
            number(run.score),
            f"{run.steps:,.0f}",
            run.status,
        ]
        for cell in comparison.cells
        for run in cell.runs
    ]
    tables.append(
        Table("Every run", "", ["Task", "Group", "Seed", "Score", "Steps", "Status"], rows, (2, 3, 4))
    )
    keys = [key for key in runs[0].settings if not key.startswith(("trainer.logger", "trainer.callbacks"))]
    varying = set(differing(runs, keys))
    rows = [[key, show(runs[0].settings[key])] for key in keys if key not in varying]
    return [*tables, Table("Settings in common", "", ["Setting", "Value"], rows)]


def spreadsheet(comparison: Comparison) -> bytes:
    """A row for each run."""

    def inert(cell: Any) -> Any:
        return as_text(printable(cell)) if isinstance(cell, str) else cell

    text = io.StringIO()
    writer = csv.writer(text)
    facts = [
        "run",
        "task",
        "group",
        "seed",
        "status",
        "steps",
        "seconds",
        "score",
        "human_normalized_percent",
    ]
    writer.writerow(
        map(inert, [*facts, "group_iqm", "group_low", "group_high", "flags", *comparison.differences])
    )
    for cell in comparison.cells:
        for run in cell.runs:
            row = [
                str(run.path),
                cell.task,
                cell.group,
                run.settings.get("run.seed"),
                run.status,
                int(run.steps),
            ]
            row += [
                run.seconds,
                run.score,
                run.human_percent,
                *(cell.estimate or [None] * 3),
                "; ".join(cell.flags),
            ]
            values = (run.settings.get(key) for key in comparison.differences)
            writer.writerow(
                map(inert, row + [show(it) if isinstance(it, list | bool) else it for it in values])
            )
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for another encoding
