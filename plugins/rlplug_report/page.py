"""One HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from datetime import date
from html import escape
from importlib.metadata import version

from rlplug_report.comparison import Comparison, show
from rlplug_report.plots import draw
from rlplug_report.tables import Table, details, summaries

OPENING = "<!doctype html>\n<!-- rlplug report -->"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2126; background: #fff; max-width: 1120px;
  margin: 2.5rem auto; padding: 0 1.25rem; }
h1 { font-size: 1.6rem; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .4rem; }
p.note { color: #59636e; font-size: .87rem; margin: .4rem 0; max-width: 52rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem 1.4rem .3rem 0; border-bottom: 1px solid #e3e7eb;
  vertical-align: top; }
th { border-bottom: 2px solid #1c2126; }
.number { text-align: right; white-space: nowrap; }
.flags { color: #a8430a; }
img { width: 100%; min-width: 700px; }
li { margin: .4rem 0; max-width: 60rem; }
details { margin: .7rem 0; }
summary { cursor: pointer; font-weight: 600; }
"""


def page(comparison: Comparison) -> bytes:
    algorithms = list(dict.fromkeys(show(run.settings["algorithm.name"]) for run in comparison.runs))
    title = escape(f"{_some(algorithms, 'algorithms')} on {_some(list(comparison.tasks), 'tasks')}")
    count = len(comparison.runs)
    parts = [
        f'{OPENING}\n<html lang="en"><meta charset="utf-8"><title>{title}</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
        """style-src 'unsafe-inline'">""",
        f"<style>{STYLE}</style><h1>{title}</h1>",
        f'<p class="note">{count:,} run{"s" * (count > 1)}, reported on {date.today()} '
        f"by rlplug {version('rlplug')}.</p>",
        *(f"<h2>{escape(table.title)}</h2>{_table(table)}" for table in summaries(comparison)),
    ]
    if comparison.findings:
        parts += ["<h2>Why is it not learning?</h2><ul>"]
        for cell, runs, text in comparison.findings:
            where = f"{cell.task}, {cell.group}"
            parts.append(f"<li><b>{escape(where)}</b> ({runs} of {len(cell.runs)} runs). {escape(text)}</li>")
        parts += ["</ul>"]
    parts.append(
        '<h2>Learning curves</h2><p class="note">A line is the mean over seeds, and its band the 95% '
        "bootstrap interval. A run that has ended keeps its last value. Thin lines are single runs, where "
        "some have failed or are unfinished.</p>"
    )
    for task in comparison.tasks:
        image = f"data:image/svg+xml;base64,{b64encode(draw(comparison, [task], 'svg')).decode()}"
        parts.append(f'<div class="scroll"><img alt="Curves on {escape(task)}" src="{image}"></div>')
    parts += ["<h2>Details</h2>"]
    parts += [
        f"<details><summary>{escape(it.title)}</summary>{_table(it)}</details>" for it in details(comparison)
    ]
    return "\n".join([*parts, "</html>\n"]).encode()


def _some(names: list[str], plural: str) -> str:
    if len(names) > 4:
        return f"{len(names)} {plural}"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        kinds = [
            "number" if at in table.numbers else "flags" * (name == "Flags")
            for at, name in enumerate(table.head)
        ]
        return "".join(
            f'<{tag} class="{kind}">{escape(it)}</{tag}>' for kind, it in zip(kinds, cells, strict=True)
        )

    rows = "\n".join(
        f"<tr>{it}</tr>" for it in [row(table.head, "th"), *(row(cells, "td") for cells in table.rows)]
    )
    return f'<div class="scroll"><table>{rows}</table></div><p class="note">{escape(table.note)}</p>'
