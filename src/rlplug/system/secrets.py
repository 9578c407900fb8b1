"""Keeps passwords out of what is stored, and free-form text out of what is made to be passed on."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlplug.system.errors import UserError, secrets_read

HIDDEN = "(hidden)"
SECRET_KEY = re.compile(
    r"(?i)passw|passphrase|secret|credential|api.?key|(^|[._-])(token|auth|key|pin|pwd|pass)$"
)
# The user and the query of a URL, and the arguments of a "scheme:program ...".
PRIVATE_PARTS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\S*=\S*")
COMMAND = re.compile(r"(\w{2,}:\S+\s).+", re.DOTALL)


def variables_in(value: Any) -> Iterator[str]:
    """The environment variables that a free-form value names, each as `{ env = "NAME" }`."""
    if name := _variable(value):
        yield name
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from variables_in(item)


def with_variables(arguments: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Keyword arguments, with the value of each variable that they name. `key` is their recipe key."""

    def read(value: Any) -> Any:
        if name := _variable(value):
            if name not in os.environ:
                raise UserError(f"names the environment variable {name}, which is not set", key)
            secrets_read[os.environ[name]] = f"${name}"
            return os.environ[name]
        if isinstance(value, dict):
            return {inner: read(item) for inner, item in value.items()}
        return [read(item) for item in value] if isinstance(value, list) else value

    return {name: read(value) for name, value in arguments.items()}


def shareable(key: str, value: Any, shows_text: bool = False) -> Any:
    """The value of a dotted recipe key, or a whole table, with all that might be a secret hidden.

    That is whatever has a key such as "password" and, unless `shows_text`, all text among arguments.
    """
    parts = key.removeprefix("evaluation.").split(".")
    if _variable(value) or (len(parts) > 3 and parts[-1] == "env" and _variable({"env": value})):
        return value
    if isinstance(value, dict):
        return {name: shareable(f"{key}.{name}", item, shows_text) for name, item in value.items()}
    if isinstance(value, list):
        return [_shareable_item(key, item, shows_text) for item in value]
    if any(map(SECRET_KEY.search, parts[1:])) and not isinstance(value, bool):
        return HIDDEN
    if not isinstance(value, str):
        return value
    if len(parts) > 2 and not shows_text:
        return HIDDEN
    command = COMMAND.fullmatch(value) if parts[-1] != "id" else None
    return PRIVATE_PARTS.sub(HIDDEN, command[1] + HIDDEN if command else value)


def _shareable_item(key: str, item: Any, shows_text: bool) -> Any:
    """In a setting's own list of tables, such as `env.wrappers`, the `name` of each is no argument."""
    shown = shareable(key, item, shows_text)
    is_named = isinstance(item, dict) and "name" in item and key.removeprefix("evaluation.").count(".") == 1
    return shown | {"name": item["name"]} if is_named else shown


def _variable(value: Any) -> str | None:
    name = value.get("env") if isinstance(value, dict) and len(value) == 1 else None
    return name if isinstance(name, str) and re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else None
