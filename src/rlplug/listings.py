"""The text of `rlplug plugins`, `recipes` and `describe`."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, get_args, get_origin

from rlplug.errors import UserError, suggest
from rlplug.plugin import RECORDS
from rlplug.recipe.files import bundled_recipes
from rlplug.recipe.tables import HOST_TABLES
from rlplug.registry import installed
from rlplug.settings import Settings


def plugins_as_data() -> dict[str, Any]:
    entries = [entry for record in RECORDS for entry in installed().of_kind(record.kind)]
    found = [
        {
            "kind": entry.plugin.kind,
            "name": entry.plugin.name,
            "package": entry.package,
            "version": entry.version,
            "summary": entry.plugin.summary,
        }
        for entry in entries
    ]
    return {"plugins": found, "broken": [asdict(broken) for broken in installed().broken]}


def plugins() -> str:
    found = plugins_as_data()["plugins"]
    rows = [(it["kind"], it["name"], f"{it['package']} {it['version']}", it["summary"]) for it in found]
    problems = dict.fromkeys(map(str, installed().broken))
    for it in found:
        try:
            installed().find(it["kind"], it["name"])
        except UserError as clash:
            problems[str(clash)] = None
    return "\n\n".join([_table([("KIND", "NAME", "PACKAGE", "SUMMARY"), *rows]), *problems])


def recipes() -> str:
    """Each recipe with its first line, which is a comment."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in bundled_recipes().items()}
    return _table([(name, text.partition("\n")[0].lstrip("# ")) for name, text in texts.items()])


def describe(name: str) -> str:
    name = name.lower()
    parts = []
    if table := HOST_TABLES.get(name):
        parts.append(f"[{name}] {table.__doc__}\n\n{_settings(table)}")
    for entry in installed().entries:
        if (plugin := entry.plugin).name.lower() == name:
            lines = [f"{plugin.name} ({plugin.kind}, from {entry.package} {entry.version}): {plugin.summary}"]
            lines += [f"Actions: {', '.join(actions)}"] if (actions := getattr(plugin, "actions", ())) else []
            others = getattr(plugin, "defaults", {}).items()
            implied = [
                f"{table}.{key} = {json.dumps(value)}"
                for table, keys in others
                for key, value in keys.items()
            ]
            lines += [f"Defaults elsewhere: {', '.join(implied)}"] if implied else []
            parts.append("\n".join([*lines, "", _settings(plugin.settings)]))
    if not parts:
        names = [*HOST_TABLES, *(entry.plugin.name for entry in installed().entries)]
        raise UserError(f"No plugin or table is named {name!r}. {suggest(name, names, listed=100)}")
    return "\n\n".join(parts)


def _settings(model: type[Settings]) -> str:
    rows = []
    for key, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        text = field.description or ""
        if get_origin(field.annotation) is Literal:
            text += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
        rows.append((key if default is None else f"{key} = {json.dumps(default)}", text))
    return _table(rows) if rows else "It has no settings."


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, of which the last is wrapped to the terminal."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    room = max(shutil.get_terminal_size((120, 0)).columns - sum(widths), 30)
    lines = []
    for *cells, last in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append(start + f"\n{' ' * len(start)}".join(textwrap.wrap(last, room)))
    return "\n".join(lines)
