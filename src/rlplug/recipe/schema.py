"""A JSON Schema of recipes, which gives editors completion and help."""

from typing import Any

from rlplug.contracts.settings import Settings
from rlplug.plugins.registry import Registry
from rlplug.recipe.tables import HOST_TABLES

KINDS = {
    "algorithm": "algorithm",
    "env": "environment",
    "network": "network",
    "critic": "network",
    "collector": "collector",
    "buffer": "buffer",
    "data": "dataset",
    "runner": "runner",
}
UNSET = {"const": "none"}


def recipe_schema(registry: Registry) -> dict[str, Any]:
    """No key is required, since the recipe that one extends may have it."""
    tables: dict[str, Any] = {"extends": {"type": "string", "description": "A recipe to start from."}}
    for table, kind in KINDS.items():
        plugins = [entry.plugin for entry in registry.of_kind(kind)]
        choices = []
        for plugin in plugins:
            choices.append(_table(plugin.settings))
            choices[-1]["properties"]["name"] = {"const": plugin.name, "description": plugin.summary}
        tables[table] = {"anyOf": choices}
    tables |= {table: _table(model) for table, model in (HOST_TABLES | registry.command_tables()).items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "rlplug recipe",
        "type": "object",
        "properties": tables,
        "additionalProperties": False,
    }


def _table(model: type[Settings]) -> dict[str, Any]:
    schema = model.model_json_schema()
    definitions = schema.get("$defs", {})

    def inlined(part: Any, depth: int = 0) -> Any:
        if isinstance(part, dict) and "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]], depth + 1) if depth < 5 else {}
        if isinstance(part, dict):
            return {key: inlined(value, depth) for key, value in part.items()}
        return [inlined(item, depth) for item in part] if isinstance(part, list) else part

    keys = {}
    for key, rule in inlined(schema["properties"]).items():
        notes = {name: rule.pop(name) for name in ("description", "default") if rule.get(name) is not None}
        keys[key] = notes | {"anyOf": [rule, UNSET]}
    return {"type": "object", "properties": keys, "additionalProperties": False}
