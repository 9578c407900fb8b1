"""Reads recipe files, follows `extends` and applies overrides, remembering where each key came from."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlplug.errors import UserError, suggest
from rlplug.registry import Registry, installed

MAX_BYTES = 1_000_000
MAX_EXTENDS = 20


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
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, {"true": True, "false": False}.get(value.lower(), value)


@dataclass
class Draft:
    """A recipe's tables before validation."""

    source: str
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    registry: Registry = field(default_factory=installed)
    env_function: Callable[..., Any] | None = None

    def origin(self, key: str) -> str:
        """The file or option that last set a dotted key."""
        return self.origins.get(".".join(key.split(".")[:2]), self.origins.get(key, self.source))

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

    def override(self, key: str, value: Any, origin: str) -> None:
        table, *inner = key.split(".")
        for part in reversed(inner):
            value = {part: value}
        self.merge({table: value}, origin)

    def use_env(self, function: Callable[..., Any]) -> None:
        """Has a function make the environment. The id names it, so an importable one is found again."""
        if not callable(function) or (hasattr(function, "step") and not isinstance(function, type)):
            raise UserError(
                f"env should make a new environment each time, as `lambda: MyEnv()` does, not be {function!r}"
            )
        named = function if hasattr(function, "__qualname__") else type(function)
        self.override("env.id", f"{named.__module__}:{named.__qualname__}", "env")
        self.env_function = function

    def merge(self, tables: Mapping[str, Any], origin: str) -> None:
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


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` on top. Tables merge key by key; other values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_tables else value
    return result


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
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f'{path}: not valid TOML: {error}. Text needs "straight quotes", true and false are '
            "lower case, and numbers are written as 0.5, 300_000 or 3e5."
        ) from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
