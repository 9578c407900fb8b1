"""A validated recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import date, time
from pkgutil import resolve_name
from typing import Any

import tomli_w
from pydantic_core import to_jsonable_python

from rlplug.contracts.report import FIRST_COLUMNS
from rlplug.contracts.settings import NO_ENVIRONMENT
from rlplug.plugins.registry import Entry, Registry
from rlplug.recipe.tables import CurriculumSettings, EvaluationSettings, RunSettings, TrainerSettings


@dataclass(frozen=True)
class Choice:
    """The plugin that a table names, and the table as validated by that plugin."""

    entry: Entry
    settings: Any
    inner: tuple["Choice", ...] = ()
    """The plugins that the table names in turn: an algorithm's add-ons, or a network's memory."""

    @property
    def name(self) -> str:
        return self.entry.plugin.name

    def load(self) -> Any:
        return self.entry.plugin.load()


@dataclass(frozen=True)
class Recipe:
    """One field for each table. An algorithm that needs no network, collector or buffer has None there."""

    algorithm: Choice
    env: Choice
    network: Choice | None
    critic: Choice | None
    collector: Choice | None
    buffer: Choice | None
    data: Choice | None
    runner: Choice
    evaluation: EvaluationSettings
    trainer: TrainerSettings
    run: RunSettings
    curriculum: CurriculumSettings | None = None
    compiler_entries: tuple[Entry, ...] = ()
    groups: Mapping[str, "Recipe"] = field(default_factory=dict)
    """With several agents: the recipe of each group that learns."""

    def implementation(self) -> Any:
        """The `Algorithm` that makes the run's learners and its agent."""
        return resolve_name(self.env.settings.coordinator) if self.groups else self.algorithm.load()

    @property
    def ranks(self) -> int:
        """An asynchronous runner has one, and spreads its own workers over `trainer.devices`."""
        return 1 if self.runner.load().asynchronous else self.trainer.ranks_per_node * self.trainer.num_nodes

    @property
    def learners(self) -> int:
        return self.ranks * self.runner.load().learners_per_rank(self.runner.settings)

    @property
    def remote_cores(self) -> int | None:
        return self.runner.load().remote_cores(self.runner.settings)

    @property
    def learners_per_node(self) -> int:
        """Of learners that are elsewhere, one is taken to need no more than this machine has."""
        return 1 if self.remote_cores else max(self.learners // self.trainer.num_nodes, 1)

    @property
    def has_environment(self) -> bool:
        return bool(self.env.settings.id != NO_ENVIRONMENT)

    @property
    def target(self) -> float | None:
        """The evaluation's score that ends the run."""
        return self.run.target_return if self.evaluation.target is None else self.evaluation.target

    def compilers(self, mode: str) -> list[Any] | None:
        return Registry(list(self.compiler_entries)).compilers(mode)

    def choices(self) -> list[Choice]:
        tables = [table for table in vars(self).values() if isinstance(table, Choice)]
        tables += [it for group in self.groups.values() for it in group.choices() if it is not group.env]
        return [*tables, *(it for table in tables for it in table.inner)]

    def named_code(self, has_env_function: bool = False) -> list[str]:
        """What running it would import, beyond installed plugins."""
        changed = {key.lower(): value for key, value in self.evaluation.env.items()}
        env = self.env.settings.model_copy(update={"id": ""} if has_env_function else {})
        others = (choice.settings for choice in self.choices() if choice is not self.env)
        tables = [env, env.model_copy(update=changed), *others, self.trainer]
        names = [name for table in tables for name in table.named_code()]
        return list(dict.fromkeys([*names, *env.named_transforms()]))

    def tables(self) -> dict[str, dict[str, Any]]:
        """Every setting as plain data, from which the same recipe can be read."""
        tables = {}
        for name, table in vars(self).items():
            if isinstance(table, Choice):
                tables[name] = {"name": table.name} | _plain(table.settings)
            elif table is not None and name in TABLE_NAMES:
                tables[name] = _plain(table)
        return tables

    def by_dotted_key(self) -> dict[str, Any]:
        return {f"{table}.{key}": it for table, keys in self.tables().items() for key, it in keys.items()}

    def metric_names(self) -> list[str]:
        names = list(FIRST_COLUMNS)
        for choice in filter(None, (self.algorithm, self.runner, self.env)):
            listed = choice.entry.plugin.metrics
            if listed is None:
                listed = ["info_*", "eval_*"] if choice is self.env else ["*"]
            names += listed(choice.settings) if callable(listed) else listed
        for addon in self.algorithm.inner:
            names += [f"{addon.name}_*", f"loss_{addon.name}*"]
        return names + ["curriculum_stage"] * bool(self.curriculum) + ["*"] * bool(self.trainer.callbacks)

    def describe(self) -> str:
        network = [f"{self.network.name} network"] if self.network else []
        parts = [
            *network,
            f"{self.runner.name} runner",
            f"{self.learners} x {self.env.settings.num_envs} environments",
            self.trainer.accelerator,
        ]
        return f"{self.algorithm.name} on {self.env.settings.id} ({', '.join(parts)})"

    def to_toml(self) -> str:
        return tomli_w.dumps(self.tables())


TABLE_NAMES = [it.name for it in fields(Recipe)][:-2]


def _plain(settings: Any) -> dict[str, Any]:
    return _for_toml(settings.model_dump(exclude_none=True))


def _for_toml(value: Any) -> Any:
    """JSON's types, and those that TOML has besides: infinity, dates and times."""
    if isinstance(value, dict):
        return {str(key): _for_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_toml(item) for item in value]
    if isinstance(value, float | date | time):
        return float(value) if isinstance(value, float) else value
    return to_jsonable_python(value)
