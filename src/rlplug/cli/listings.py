"""The text of `rlplug plugins`, `recipes` and `describe`."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, get_args, get_origin

from rlplug.contracts.settings import Settings
from rlplug.plugins.records import RECORDS
from rlplug.plugins.registry import Registry, installed
from rlplug.recipe.files import bundled_recipes
from rlplug.recipe.tables import HOST_TABLES
from rlplug.system.errors import UserError, suggest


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
    texts = {name: found[0][0].read_text(encoding="utf-8-sig") for name, found in bundled_recipes().items()}
    return _table([(name, text.partition("\n")[0].lstrip("# ")) for name, text in texts.items()])


def describe(name: str, registry: Registry) -> str:
    name = name.lower()
    parts = []
    if table := HOST_TABLES.get(name):
        parts.append(f"[{name}] {table.__doc__}\n\n{_table(_settings(table))}")
    for entry in registry.entries:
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
            lines += textwrap.wrap(_suited(plugin.settings), 110)
            parts.append(
                "\n".join([*lines, "", _table(_settings(plugin.settings) or [("", "It has no settings.")])])
            )
    if not parts:
        names = [*HOST_TABLES, *(entry.plugin.name for entry in registry.entries)]
        raise UserError(f"No plugin or table is named {name!r}. {suggest(name, names, listed=100)}")
    return "\n\n".join(parts)


def reference(registry: Registry) -> str:
    """Every table's and every plugin's settings, as a Markdown page."""
    sections = [(f"[{name}]", table.__doc__, table) for name, table in HOST_TABLES.items()]
    for record in RECORDS:
        plugins = sorted((entry.plugin for entry in registry.of_kind(record.kind)), key=lambda it: it.name)
        sections += [
            (f"{it.name} ({it.kind})", f"{it.summary}. {_suited(it.settings)}".strip(), it.settings)
            for it in plugins
        ]
    lines = [
        "# Settings",
        "",
        "`rlplug describe` prints this page. A key with no value has no fixed default.",
    ]
    for title, summary, model in sections:
        if rows := _settings(model):
            lines += ["", f"## {title}", "", str(summary), "", "| Key and default | Meaning |", "|---|---|"]
            lines += [f"| `{key}` | {' '.join(text.split())} |" for key, text in rows]
    return "\n".join(lines)


def _suited(model: type[Settings]) -> str:
    own = model.suited_defaults.__doc__
    if not own or own == Settings.suited_defaults.__doc__:
        return ""
    return f'Unless run.defaults is "plain", some of the defaults below give way. {" ".join(own.split())}'


def _settings(model: type[Settings]) -> list[tuple[str, str]]:
    rows = []
    for key, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if field.default_factory and not isinstance(default, list | dict):
            default = None  # it depends on the machine
        text = field.description or ""
        if get_origin(field.annotation) is Literal:
            text += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
        rows.append((key if default is None else f"{key} = {json.dumps(default)}", text))
    return rows


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, of which the last is wrapped to the terminal."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    room = max(shutil.get_terminal_size((120, 0)).columns - sum(widths), 30)
    lines = []
    for *cells, last in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append(start + f"\n{' ' * len(start)}".join(textwrap.wrap(last, room)))
    return "\n".join(lines)


def plugin_names() -> set[str]:
    """The names that installed plugins and recipes have taken."""
    return {entry.plugin.name.lower() for entry in installed().entries} | set(bundled_recipes())
