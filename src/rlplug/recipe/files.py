"""Reads recipe files, follows `extends` and applies overrides, remembering where each key came from."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlplug.plugins.registry import Registry, installed
from rlplug.system.errors import UserError, suggest

MAX_BYTES = 1_000_000
MAX_EXTENDS = 20
MAX_DEPTH = 32
TOO_DEEP = f"tables and lists can be nested at most {MAX_DEPTH} deep"
# Python's parser takes time in the square of a dotted key's length.
LONG_KEY = re.compile(
    rf"""^[ \t\[]*(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *+\. *+){{{MAX_DEPTH}}}""", re.MULTILINE
)


def bundled_recipes(registry: Registry | None = None) -> dict[str, list[tuple[Path, str]]]:
    """The recipes that ship with rlplug or a plugin, by their name without `.toml`, with their packages."""
    package = Path(__file__).resolve().parents[1]
    own = package / "bundled_recipes"
    if not own.is_dir():  # an editable install reads the checkout
        own = package.parents[1] / "recipes"
    recipes: dict[str, list[tuple[Path, str]]] = {}
    for folder, owner in [(own, "rlplug"), *(registry or installed()).recipe_folders]:
        for path in sorted(folder.rglob("*.toml"), key=lambda path: (len(path.parts), path)):
            name = path.relative_to(folder).with_suffix("").as_posix().lower()
            recipes.setdefault(name, []).append((path, owner))
    return recipes


def is_bundled(source: str) -> bool:
    own = (path for found in bundled_recipes().values() for path, owner in found if owner == "rlplug")
    return Path(source).resolve() in own


def locate(name: str, registry: Registry, beside: Path = Path()) -> Path:
    """The file of this name or, failing that, the bundled recipe."""
    path = beside / Path(name).expanduser()
    for candidate in (path, Path(f"{path}.toml")):
        if candidate.is_file():
            return candidate
    bundled = bundled_recipes(registry)
    short = Path(name).as_posix().lower().removeprefix("recipes/").removesuffix(".toml")
    if short not in bundled:
        advice = suggest(short, bundled, listed=0)
        raise UserError(f"{name}: no such recipe. {advice} `rlplug recipes` lists the bundled ones.")
    paths, packages = zip(*bundled[short], strict=True)
    if len(paths) > 1:
        raise UserError(
            f"{name}: the packages {' and '.join(packages)} each have this recipe. Give its path."
        )
    return paths[0]


def parse_assignment(text: str) -> tuple[str, Any]:
    """Splits KEY=VALUE. A value that is not TOML is a string, so that names need no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UserError(f"--set {text}: expected KEY=VALUE, such as --set run.steps=1e6")
    try:
        (parsed,) = tomllib.loads(f"value = {value}").values()  # a second line would be a second key
        if re.search(r"\S#", value):
            tomllib.loads(f"value = [{value}]")  # fails if TOML took the end of "12#4" for a comment
    except RecursionError:
        raise UserError(f"--set {key}: {TOO_DEEP}") from None
    except ValueError:
        return key, {"true": True, "false": False}.get(value.lower(), value)
    return key, parsed


@dataclass
class Draft:
    """A recipe's tables before validation."""

    source: str
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    registry: Registry = field(default_factory=installed)
    env_function: Callable[..., Any] | None = None
    is_cloned: bool = False
    """See `Task`."""

    @property
    def dotted_keys(self) -> list[str]:
        return [f"{table}.{key}" for table, keys in self.tables.items() for key in keys]

    def origin(self, key: str) -> str:
        """The file or option that last set a dotted key or, for a table, all that set any of its keys."""
        if "." in key:
            return self.origins.get(".".join(key.split(".")[:2]), self.source)
        own = (origin for name, origin in self.origins.items() if name.partition(".")[0] == key)
        return " and ".join(dict.fromkeys(own)) or self.source

    def read(self, path: Path, children: tuple[Path, ...] = ()) -> None:
        if path.resolve() in children:
            raise UserError(f"{children[-1]}: extends: {path.name} ends up extending itself")
        if len(children) > MAX_EXTENDS:
            raise UserError(f"{self.source}: extends: the chain is over {MAX_EXTENDS} files long")
        tables = _lower_keys(_parse(path), str(path))
        if (parent := tables.pop("extends", None)) is not None:
            try:
                base = locate(str(parent), self.registry, path.parent)
            except UserError as error:
                raise UserError(f"{path}: extends: {error}") from None
            self.read(base, (*children, path.resolve()))
        self.merge(tables, str(path))

    def override(self, key: str, value: Any, origin: str, layer: str | None = None) -> None:
        table, *inner = key.split(".")
        for part in reversed(inner):
            value = {part: value}
        self.merge({table: value}, origin, layer)

    def use_env(self, function: Callable[..., Any], layer: str | None = None) -> None:
        """Has a function make the environment. The id names it, so an importable one is found again."""
        if not callable(function) or (hasattr(function, "step") and not isinstance(function, type)):
            raise UserError(
                f"env should make a new environment each time, as `lambda: MyEnv()` does, not be {function!r}"
            )
        named = function if hasattr(function, "__qualname__") else type(function)
        self.override("env.id", f"{named.__module__}:{named.__qualname__}", "env", layer)
        self.env_function = function

    def merge(self, tables: Mapping[str, Any], origin: str, layer: str | None = None) -> None:
        """`layer` is another origin that these tables were given together with."""
        _require_shallow(tables, origin)
        task = self.tables.get("env", {}).get("id")
        for name, table in _lower_keys(tables, origin).items():
            if not isinstance(table, Mapping):
                raise UserError(
                    f"{origin}: {name}: every setting belongs to a table, as in `algorithm.name`, "
                    "`env.id` or `run.steps`."
                )
            table = _lower_keys(table, origin)
            self.tables[name] = merged(self.tables.get(name, {}), table)
            self.origins.setdefault(name, origin)
            self.origins.update({f"{name}.{key}": origin for key in table})
            for key, value in table.items():
                if value is None or (isinstance(value, str) and value.lower() == "none"):
                    del self.tables[name][key]
        # A return that solves one task says nothing about another, or about another metric.
        is_new_task = bool(task) and str(task).casefold() != str(self.tables["env"].get("id")).casefold()
        has_new_metric = self.origins.get("evaluation.metric") == origin
        if (is_new_task or has_new_metric) and self.origins.get("run.target_return", origin) not in (
            origin,
            layer,
        ):
            self.tables["run"].pop("target_return", None)
            del self.origins["run.target_return"]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` on top. Tables merge key by key; other values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_tables else value
    return result


def _require_shallow(tables: Mapping[str, Any], origin: str) -> None:
    level: list[Any] = [tables]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(it): it for it in level if isinstance(it, Mapping | list | tuple)}.values()
        level = [item for it in containers for item in (it.values() if isinstance(it, Mapping) else it)]
    if level:
        raise UserError(f"{origin}: {TOO_DEEP}")


def _lower_keys(table: Mapping[str, Any], origin: str) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise UserError(f"{origin}: {key}: given twice, in different letter case")
        lowered[key.lower()] = value
    return lowered


def _parse(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: a recipe can have at most {MAX_BYTES:,} bytes")
        if LONG_KEY.search(text := path.read_text(encoding="utf-8-sig")):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{path}: not valid TOML: {error}. {_advice(text, str(error))}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def _advice(text: str, problem: str) -> str:
    """Names a character that looks like another, or like none, as text from a web page often has."""
    place = re.search(r"line (\d+), column (\d+)", problem)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if not found.isascii() and not found.isalnum():
        name = unicodedata.name(found, "control character").lower()
        return f"The character there is a {name} (U+{ord(found):04X}). Delete it, or type its plain form."
    return (
        'Text needs "straight quotes", true and false are lower case, and numbers are written as 0.5, '
        "300_000 or 3e5."
    )
