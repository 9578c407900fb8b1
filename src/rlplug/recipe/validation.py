"""Checks each table of a draft against the settings of the plugin that it names."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import get_annotations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from rlplug.contracts.settings import GradientSettings, Settings, Task
from rlplug.plugins.registry import Entry, PluginSource, installed
from rlplug.recipe.files import Draft, locate, merged
from rlplug.recipe.model import TABLE_NAMES, Choice, Recipe
from rlplug.recipe.tables import HOST_TABLES
from rlplug.system.errors import UserError, suggest
from rlplug.system.launchers import (
    launched_layout,
    require_layout,
)
from rlplug.system.machine import usable_memory

if TYPE_CHECKING:
    from rlplug.contracts.environment import EnvironmentSource
    from rlplug.contracts.spaces import Spaces

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

EVALUATION_ENVS = 10
BYTES_PER_PROCESS = 300_000_000  # with torch and TorchRL imported


def read_draft(
    source: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    overrides_name: str = "overrides",
    *,
    plugins: Iterable[PluginSource] = (),
    env: Callable[..., Any] | None = None,
) -> Draft:
    """A file, a bundled recipe or a mapping of tables, with dotted keys overridden."""
    registry = installed().including(plugins)
    if isinstance(source, Mapping):
        draft = Draft("recipe", registry=registry)
        draft.merge(source, draft.source)
    else:
        path = locate(os.fspath(source), registry)
        draft = Draft(str(path), registry=registry)
        draft.read(path)
    for key, value in (overrides or {}).items():
        draft.override(key, os.fspath(value) if isinstance(value, Path) else value, overrides_name)
    if env is not None:
        draft.use_env(env, overrides_name)
    return draft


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


def validate(draft: Draft, spaces: "Spaces | None" = None) -> Recipe:
    """The recipe. An unnamed network is chosen from `spaces`; without them its keys are only checked."""
    commands = draft.registry.command_tables()
    for name in draft.tables:
        if name in commands:
            command_settings(draft, name)
        elif name not in TABLE_NAMES:
            advice = suggest(name, [*TABLE_NAMES, *commands])
            raise UserError(f"{draft.origin(name)}: [{name}]: unknown table. {advice}")
    algorithm = _named(draft, "algorithm", {})
    env = _environment(draft)
    needs: Any = algorithm.plugin
    offers: Any = env.plugin
    uses = needs.defaults
    if issubclass(needs.settings, GradientSettings):
        uses = merged({"collector": {"name": "vector"}}, uses)
    defaults = merged(offers.defaults, uses)
    if spaces is not None:
        run = _settings(draft, "run", HOST_TABLES["run"], draft.tables.get("run", {}), defaults)
        task = Task(spaces, run.horizon or run.steps, draft.dotted_keys)
        suited = _suited(needs, task) if run.defaults == "suited" else {}
        defaults = merged(merged(uses, suited), merged(offers.defaults, _without(uses, suited)))

    def choice(table: str, entry: Entry) -> Choice:
        given = {key: value for key, value in draft.tables.get(table, {}).items() if key != "name"}
        return Choice(entry, _settings(draft, table, entry.plugin.settings, given, defaults))

    tables: dict[str, Any] = {"algorithm": choice("algorithm", algorithm), "env": choice("env", env)}
    for table in ("network", "collector", "buffer", "runner"):
        tables[table] = None
        if table not in uses and table != "runner":
            if draft.tables.get(table):
                raise UserError(f"{draft.origin(table)}: [{table}]: {needs.name} uses no {table}")
        elif table != "network" or "name" in merged(defaults, draft.tables)[table]:
            tables[table] = choice(table, _named(draft, table, defaults))
        elif spaces is not None:
            with blame(draft, "network.name"):
                entry = draft.registry.best(
                    table, lambda it: it.suits(spaces) if it.suits else 0, str(spaces)
                )
            tables[table] = choice(table, entry)
        else:
            _check_network_keys(draft)
    for table, model in HOST_TABLES.items():
        tables[table] = _settings(draft, table, model, draft.tables.get(table, {}), defaults)
    recipe = Recipe(**tables, compiler_entries=tuple(draft.registry.of_kind("compiler")))
    evaluation_env_settings(recipe, draft)
    try:
        recipe.to_toml().encode()
    except (TypeError, ValueError) as error:  # Python callers can pass any object
        raise UserError(f"{draft.source}: every value must be one that TOML can hold: {error}") from None
    if recipe.evaluation.period == 0 and recipe.run.target_return is not None:
        with blame(draft, "evaluation.period"):
            raise UserError("is 0, so no evaluation would ever see run.target_return reached")
    return recipe


def _suited(plugin: Any, task: Task) -> dict[str, dict[str, Any]]:
    """What a variant has chosen for itself, as a field that it declares again or in its record, stands."""
    *heirs, author = _up_to_suited_defaults(plugin.settings)
    chosen = {f"algorithm.{key}" for heir in heirs for key in get_annotations(heir)}
    if str(plugin.implementation).partition(".")[0] != author.__module__.partition(".")[0]:
        chosen |= {f"{table}.{key}" for table, keys in plugin.defaults.items() for key in keys}
    tables: dict[str, dict[str, Any]] = {}
    for key, value in plugin.settings.suited_defaults(task._replace(given={*task.given, *chosen})).items():
        table, _, name = key.partition(".")
        if key not in chosen:
            tables.setdefault(table, {})[name] = value
    return tables


def _up_to_suited_defaults(model: type[Settings]) -> list[type]:
    count = next(index for index, it in enumerate(model.__mro__, 1) if "suited_defaults" in vars(it))
    return list(model.__mro__[:count])


def _without(tables: Mapping[str, Any], taken: Mapping[str, Any]) -> dict[str, Any]:
    return {
        table: {key: it for key, it in keys.items() if key not in taken.get(table, ())}
        for table, keys in tables.items()
    }


def command_settings(draft: Draft, name: str) -> Any:
    return _settings(draft, name, draft.registry.command_tables()[name], draft.tables.get(name, {}), {})


def check_processes(recipe: Recipe, draft: Draft) -> None:
    """Refuses a job whose processes cannot work together or cannot fit, before any is started."""
    runner, trainer = recipe.runner, recipe.trainer
    with blame(draft, "trainer.devices"):
        if runner.load().asynchronous and (trainer.num_nodes > 1 or trainer.strategy == "ddp"):
            raise UserError(
                f'the {runner.name} runner starts its own workers, and takes no num_nodes or "ddp"'
            )
        require_layout(recipe.ranks, trainer.num_nodes)
    with blame(draft, "env.single_instance"):
        if recipe.env.settings.single_instance and recipe.learners > 1:
            raise UserError("allows one worker or rank only. Set runner.workers or trainer.devices to 1.")
        if recipe.env.settings.single_instance and recipe.evaluation.env:
            raise UserError("has evaluation borrow the training environment, so evaluation.env cannot differ")
    each = runner.load().learners_per_rank(runner.settings)
    counts = [f"runner.{key}" for key, value in runner.settings if value == each > 1]
    with blame(draft, next(iter(counts), "trainer.devices")):
        fit = usable_memory() // BYTES_PER_PROCESS
        if recipe.learners_per_node > fit:
            raise UserError(f"{recipe.learners_per_node} workers or ranks are too many: {fit} fit in memory")
    with blame(draft, "env.num_envs"):
        _require_room(recipe.env.settings, recipe.learners_per_node)


def _require_room(env: Any, learners: int) -> None:
    if (copies := env.num_envs * learners) > (fit := usable_memory() // env.bytes_per_copy()):
        raise UserError(f"{copies:,} copies on this machine are too many: at most {fit:,} fit in memory")


def least_memory(recipe: Recipe) -> int:
    env = recipe.env.settings
    return recipe.learners_per_node * (BYTES_PER_PROCESS + env.num_envs * env.bytes_per_copy())


def evaluation_env_settings(recipe: Recipe, draft: Draft) -> Any:
    """The `[env]` table with the changes that `evaluation.env` asks for."""
    copies = 1 if recipe.env.settings.single_instance else EVALUATION_ENVS
    changes = {key.lower(): value for key, value in recipe.evaluation.env.items()}
    given = merged(recipe.env.settings.model_dump() | {"num_envs": copies}, changes)
    settings = _settings(draft, "evaluation.env", recipe.env.entry.plugin.settings, given, {})
    if "transforms" in changes and settings.transforms != recipe.env.settings.transforms:
        with blame(draft, "evaluation.env.transforms"):
            raise UserError("are part of the agent, and cannot differ from those that it was trained with")
    if "num_envs" in changes:
        with blame(draft, "evaluation.env.num_envs"):
            _require_room(settings, 1)
    return settings


def make_source(draft: Draft, recipe: Recipe, settings: Any) -> "EnvironmentSource":
    return recipe.env.load()(settings, *filter(None, [draft.env_function]))


def _named(draft: Draft, table: str, defaults: Mapping[str, Any]) -> Entry:
    kind = "environment" if table == "env" else table
    given = draft.tables.get(table, {})
    name = given.get("name", defaults.get(table, {}).get("name"))
    with blame(draft, f"{table}.name"):
        if name is None:
            names = (entry.plugin.name for entry in draft.registry.of_kind(kind))
            raise UserError(f"missing. {suggest('', names, listed=40)}")
        return draft.registry.find(kind, str(name))


def _environment(draft: Draft) -> Entry:
    table = draft.tables.get("env", {})
    if "name" in table:
        return _named(draft, "env", {})
    with blame(draft, "env.id"):
        if not isinstance(env_id := table.get("id"), str):
            raise UserError("should be the id of an environment, in quotes, under [env]")
        return draft.registry.best("environment", lambda plugin: plugin.suits(env_id), repr(env_id))


def _check_network_keys(draft: Draft) -> None:
    """Finds a misspelt key before the environment, which decides the network, is built."""
    known = {key for entry in draft.registry.of_kind("network") for key in entry.plugin.settings.model_fields}
    for key in draft.tables.get("network", {}).keys() - known:
        with blame(draft, f"network.{key}"):
            raise UserError(f"unknown key. {suggest(key, known)}")


def _settings(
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
            return f"unknown key. {suggest(str(problem['loc'][-1]), model.model_fields, listed=40)}"
        case "missing":
            return "missing"
        case "value_error":
            return str(problem["ctx"]["error"])
    expected = problem["msg"].removeprefix("Input ").partition(", unable to parse")[0]
    if problem["type"] == "too_long":
        return f"can have at most {problem['ctx']['max_length']} entries"
    return f"{expected}, not {reprlib.repr(problem['input'])}"


def adopt_layout(draft: Draft) -> None:
    layout, given = launched_layout(), draft.tables.get("trainer", {})
    if given.get("devices") == 1 and layout.get("devices") != 1:
        return  # each task is a run of its own
    for key in layout.keys() - given.keys():
        draft.override(f"trainer.{key}", layout[key], "the launcher")
