"""Checks each table of a draft against the settings of the plugin that it names."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlplug.contracts.settings import NO_ENVIRONMENT, GradientSettings, SeveralAgentsSettings, Task
from rlplug.plugins.registry import Entry, PluginSource, installed
from rlplug.recipe.checking import blame, inner_choice, table_settings
from rlplug.recipe.files import Draft, locate, merged
from rlplug.recipe.groups import reads_state, with_groups
from rlplug.recipe.model import TABLE_NAMES, Choice, Recipe
from rlplug.recipe.networks import choose_network, spaces_read
from rlplug.recipe.suited import suited_tables, without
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
    data = _data(draft, algorithm.plugin)
    env = _environment(draft)
    needs: Any = algorithm.plugin
    offers: Any = env.plugin
    uses = needs.defaults
    if issubclass(needs.settings, GradientSettings):
        uses = merged({"collector": {"name": "vector"}}, uses)
    if issubclass(offers.settings, SeveralAgentsSettings) and reads_state(draft):
        uses = merged(uses, {"env": {"state": True}})
    defaults = merged(offers.defaults, uses)
    _refuse_unused_tables(draft, needs, uses)
    entries = {"algorithm": algorithm, "env": env} | ({"data": data} if data else {})
    for table in ("collector", "buffer", "runner"):
        if table in uses or table == "runner":
            entries[table] = _named(draft, table, defaults)
    if spaces is not None:
        run = table_settings(draft, "run", HOST_TABLES["run"], draft.tables.get("run", {}), defaults)
        own = {key: it for key, it in draft.tables.get("env", {}).items() if key != "name"}
        sized = (
            {"env.num_envs": table_settings(draft, "env", offers.settings, own, defaults).num_envs}
            if "num_envs" in own
            else {}
        )
        read = spaces_read(draft, spaces, "network", "critic")
        task, suited = Task(read, run.horizon or run.steps, {}, draft.is_cloned), dict[str, Any]()
        for entry in filter(None, (entries.get("buffer"), algorithm)) if run.defaults == "suited" else ():
            # The buffer's come first, and the algorithm takes them as given.
            given = {
                f"{table}.{key}": it
                for table, keys in merged(suited, draft.tables).items()
                for key, it in keys.items()
            }
            suited = merged(suited_tables(entry.plugin, task._replace(given=given | sized)), suited)
        defaults = merged(merged(uses, suited), merged(offers.defaults, without(uses, suited)))

    tables: dict[str, Any] = dict.fromkeys(TABLE_NAMES)
    for table, entry in entries.items():
        own = {key: value for key, value in draft.tables.get(table, {}).items() if key != "name"}
        tables[table] = Choice(entry, table_settings(draft, table, entry.plugin.settings, own, defaults))
    tables["algorithm"] = _with_addons(draft, tables["algorithm"])
    if "network" in uses:
        tables["network"] = choose_network(draft, "network", defaults, spaces)
    if draft.tables.get("critic"):
        tables["critic"] = choose_network(draft, "critic", defaults, spaces, tables["network"])
    for table, model in HOST_TABLES.items():
        if table != "curriculum" or draft.tables.get(table):
            tables[table] = table_settings(draft, table, model, draft.tables.get(table, {}), defaults)
    recipe = _with_logged_info(Recipe(**tables, compiler_entries=tuple(draft.registry.of_kind("compiler"))))
    evaluation_env_settings(recipe, draft)
    try:
        recipe.to_toml().encode()
    except (TypeError, ValueError) as error:  # Python callers can pass any object
        raise UserError(f"{draft.source}: every value must be one that TOML can hold: {error}") from None
    with blame(draft):
        _check_limits(recipe)
    return with_groups(draft, recipe, spaces, validate) if spaces is not None and spaces.groups else recipe


def _refuse_unused_tables(draft: Draft, algorithm: Any, uses: Mapping[str, Any]) -> None:
    for table in ("network", "collector", "buffer"):
        if draft.tables.get(table) and table not in uses:
            raise UserError(f"{draft.origin(table)}: [{table}]: {algorithm.name} uses no {table}")
    if draft.tables.get("critic") and not algorithm.settings.has_critic:
        raise UserError(
            f"{draft.origin('critic')}: [critic]: {algorithm.name} has no critic apart from what it acts with"
        )


def _with_addons(draft: Draft, algorithm: Choice) -> Choice:
    named = algorithm.settings.addons if isinstance(algorithm.settings, GradientSettings) else []
    if not named:
        return algorithm
    addons, spelt = zip(*(inner_choice(draft, "algorithm.addons", "addon", it) for it in named), strict=True)
    if len({it.name for it in addons}) < len(addons):
        with blame(draft, "algorithm.addons"):
            raise UserError("names an add-on twice")
    return Choice(algorithm.entry, algorithm.settings.model_copy(update={"addons": list(spelt)}), addons)


def _with_logged_info(recipe: Recipe) -> Recipe:
    """A number that the run goes by need not be listed in `env.log_info` too."""
    settings, metrics = (
        recipe.env.settings,
        (it.metric for it in (recipe.evaluation, recipe.curriculum) if it),
    )
    keys = [it.removeprefix("info_") for it in metrics if it]
    if not keys or "log_info" not in type(settings).model_fields:
        return recipe
    settings = settings.model_copy(update={"log_info": list(dict.fromkeys([*settings.log_info, *keys]))})
    return replace(recipe, env=replace(recipe.env, settings=settings))


def _check_limits(recipe: Recipe) -> None:
    run, evaluation = recipe.run, recipe.evaluation
    if run.steps is None and run.minutes is None and recipe.target is None:
        raise UserError("needs a limit. Set run.steps, run.minutes or run.target_return", "run")
    if not recipe.has_environment and recipe.target is not None:
        raise UserError("needs an environment to be evaluated in", "run.target_return")
    if evaluation.period == 0 and recipe.target is not None:
        raise UserError("is 0, so no evaluation would ever see the target reached", "evaluation.period")
    if run.target_return is not None and (
        evaluation.metric or evaluation.direction or evaluation.target is not None
    ):
        raise UserError(
            "is for a run that goes by its return. Set it to none, and use evaluation.target",
            "run.target_return",
        )
    if recipe.curriculum and recipe.env.settings.single_instance:
        raise UserError("would change the one instance, which evaluation needs as it is", "curriculum.stages")


def command_settings(draft: Draft, name: str) -> Any:
    return table_settings(draft, name, draft.registry.command_tables()[name], draft.tables.get(name, {}), {})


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
    copies = recipe.env.settings.num_envs if recipe.env.settings.single_instance else EVALUATION_ENVS
    changes = {key.lower(): value for key, value in recipe.evaluation.env.items()}
    given = merged(recipe.env.settings.model_dump() | {"num_envs": copies}, changes)
    settings = table_settings(draft, "evaluation.env", recipe.env.entry.plugin.settings, given, {})
    if "transforms" in changes and settings.transforms != recipe.env.settings.transforms:
        with blame(draft, "evaluation.env.transforms"):
            raise UserError("are part of the agent, and cannot differ from those that it was trained with")
    if "num_envs" in changes:
        with blame(draft, "evaluation.env.num_envs"):
            _require_room(settings, 1)
    return settings


def environment_alone(draft: Draft) -> "EnvironmentSource":
    """For a draft that has only `[env]`."""
    entry = _environment(draft)
    given = {key: it for key, it in draft.tables["env"].items() if key != "name"}
    settings = table_settings(draft, "env", entry.plugin.settings, given, {})
    with blame(draft, "env.id"):
        return entry.plugin.load()(settings, *filter(None, [draft.env_function]))


def make_source(draft: Draft, recipe: Recipe, settings: Any) -> "EnvironmentSource":
    return recipe.env.load()(settings, *filter(None, [draft.env_function]))


def _named(draft: Draft, table: str, defaults: Mapping[str, Any]) -> Entry:
    kind = {"env": "environment", "data": "dataset"}.get(table, table)
    given = draft.tables.get(table, {})
    name = given.get("name", defaults.get(table, {}).get("name"))
    with blame(draft, f"{table}.name"):
        if name is None:
            names = (entry.plugin.name for entry in draft.registry.of_kind(kind))
            raise UserError(f"missing. {suggest('', names, listed=40)}")
        return draft.registry.find(kind, str(name))


def _data(draft: Draft, algorithm: Any) -> Entry | None:
    table, use = draft.tables.get("data"), algorithm.settings.uses_data
    with blame(draft, "data.path"):
        if not table and use != "only":
            return None
        if use == "never":
            raise UserError(
                f"{algorithm.name} learns only from its own play. Clone the data first, for run.init_from."
            )
        if not table or not isinstance(path := table.get("path"), str):
            raise UserError(
                f"should name the data that {algorithm.name} learns from, in quotes, under [data]"
            )
        if "id" not in draft.tables.get("env", {}):
            draft.override("env.id", NO_ENVIRONMENT, draft.source)
        if "name" not in table:
            return draft.registry.best("dataset", lambda plugin: plugin.suits(path), repr(path))
    return _named(draft, "data", {})


def _environment(draft: Draft) -> Entry:
    table = draft.tables.get("env", {})
    if "name" in table:
        return _named(draft, "env", {})
    with blame(draft, "env.id"):
        if not isinstance(env_id := table.get("id"), str):
            raise UserError("should be the id of an environment, in quotes, under [env]")
        return draft.registry.best("environment", lambda plugin: plugin.suits(env_id), repr(env_id))


def adopt_layout(draft: Draft) -> None:
    layout, given = launched_layout(), draft.tables.get("trainer", {})
    if given.get("devices") == 1 and layout.get("devices") != 1:
        return  # each task is a run of its own
    for key in layout.keys() - given.keys():
        draft.override(f"trainer.{key}", layout[key], "the launcher")
