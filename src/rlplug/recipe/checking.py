"""Checks one table of a draft, and says where a mistake came from."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from rlplug.contracts.settings import Settings
from rlplug.recipe.files import Draft, merged
from rlplug.recipe.model import Choice
from rlplug.system.errors import UserError, suggest
from rlplug.system.named import as_table


@contextmanager
def blame(draft: Draft, default_key: str | None = None) -> Iterator[None]:
    """`blame_key`, which also treats a missing package as bad input."""
    try:
        with blame_key(draft, default_key):
            yield
    except ModuleNotFoundError as error:
        raise UserError(f"{draft.source}: needs a package that is not installed: {error}") from error


@contextmanager
def blame_key(draft: Draft, default_key: str | None = None) -> Iterator[None]:
    """Puts the file and the key in front of a `UserError`."""
    try:
        yield
    except UserError as error:
        if (key := error.key or default_key) is None:
            raise
        raise UserError(f"{draft.origin(key)}: {key}: {error}") from error


def table_settings(
    draft: Draft, table: str, model: type[Settings], given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Any:
    # A default may be meant for another plugin than the one that the recipe chose.
    usable = {key: value for key, value in defaults.get(table, {}).items() if key in model.model_fields}
    try:
        return model.model_validate(merged(usable, given))
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = ".".join([table, *map(str, problem["loc"][:1])])
            problems.setdefault(key, f"{draft.origin(key)}: {key}: {_explain(problem, model)}")
        raise UserError("\n".join(problems.values())) from None


def _explain(problem: Any, model: type[Settings]) -> str:
    match problem["type"]:
        case "extra_forbidden":
            if len(problem["loc"]) > 1:
                return f"unknown key {problem['loc'][-1]!r}"
            return f"unknown key. {suggest(str(problem['loc'][-1]), model.model_fields, listed=40)}"
        case "missing":
            return "missing" if len(problem["loc"]) == 1 else f"a table lacks {problem['loc'][-1]!r}"
        case "value_error":
            return str(problem["ctx"]["error"])
    expected = problem["msg"].removeprefix("Input ").partition(", unable to parse")[0]
    if problem["type"] == "too_long":
        return f"can have at most {problem['ctx']['max_length']} entries"
    return f"{expected}, not {reprlib.repr(problem['input'])}"


def inner_choice(draft: Draft, key: str, kind: str, named: Any) -> tuple[Choice, dict[str, Any]]:
    """A plugin that the value of a key names, and that value with every setting spelt out."""
    given = {name.lower(): value for name, value in as_table(named).items()}
    with blame(draft, key):
        entry = draft.registry.find(kind, given.pop("name").strip())
    settings = table_settings(draft, key, entry.plugin.settings, given, {})
    return Choice(entry, settings), {"name": entry.plugin.name} | settings.model_dump(exclude_none=True)
