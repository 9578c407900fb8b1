"""An agent in a checkpoint: its weights, with the recipe and the spaces that rebuild it."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlplug.contracts.agent import Agent
from rlplug.contracts.environment import EnvironmentSource
from rlplug.contracts.learner import Team
from rlplug.contracts.spaces import Spaces
from rlplug.recipe.checking import blame
from rlplug.recipe.devices import obstacle, playing_device
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.recipe.setup import Setup
from rlplug.recipe.sizes import WeightBudget
from rlplug.recipe.validation import make_source, validate
from rlplug.runs.checkpoints import find_checkpoint, read_checkpoint
from rlplug.runs.trust import is_own, refuse, signature
from rlplug.system.errors import UserError
from rlplug.system.randomness import private_randomness

ONLY_FOR_TRAINING = re.compile(
    r"(collector|buffer|runner|curriculum|data)\..*|run\.(steps|minutes|target_return|init_from)"
    r"|evaluation\.(period|target)|algorithm\.(lr|optimizer|addons)"
)


def pack_agent(setup: Setup, history: dict[str, Any], state: dict[str, Any], steps: int) -> dict[str, Any]:
    packed = {
        "recipe": setup.recipe.tables(),
        "spaces": setup.spaces.to_data(),
        "agent": state,
        "steps": steps,
    }
    packed |= history
    return packed | {"signature": signature(packed)}


class SavedRun:
    """`asked` holds the plugins and the environment function that the user has passed."""

    def __init__(self, folder: Path, checkpoint: str | None, asked: Draft, trust: bool) -> None:
        self.folder, self.asked = folder, asked
        self.contents = contents = read_checkpoint(find_checkpoint(folder, checkpoint))
        self.is_trusted = trust or is_own(contents)
        self._chosen: list[str] = []
        self.steps: int = contents["steps"]
        self.spaces = Spaces.from_data(contents["spaces"])
        self.draft = Draft(str(folder), registry=asked.registry)
        self.draft.merge({"run": {"defaults": "plain"}}, self.draft.source)  # formats 1 and 2 knew no others
        self.draft.merge(contents["recipe"], self.draft.source)
        if (files := contents.get("plugin_files")) and not asked.registry.given:
            if not self.is_trusted:
                refuse(folder, files)
            self.draft.registry = asked.registry.including(files)
        for table, stored in contents["recipe"].items():
            kind = {"env": "environment", "critic": "network", "data": "dataset"}.get(table, table)
            for entry in self.draft.registry.of_kind(kind):
                if entry.plugin.name == stored.get("name"):
                    self.draft.merge(
                        {table: {**entry.plugin.settings.as_before, **stored}}, self.draft.source
                    )

    def recipe(self) -> Recipe:
        return validate(self.draft, self.spaces)

    def change(self, overrides: Mapping[str, Any], origin: str) -> None:
        """Before the agent is first used. The code that these name is the user's own choice."""
        before, asked = self.recipe(), Draft(origin)
        named, had_environment = before.named_code(), before.has_environment
        for key, value in overrides.items():
            value = os.fspath(value) if isinstance(value, Path) else value
            # Here there is only the evaluation's environment, so its own table must not have the last word.
            for own in [key, *[f"evaluation.{key}"] * (key.lower().partition(".")[0] == "env")]:
                self.draft.override(own, value, origin)
            asked.override(key, value, origin)
        if "id" in asked.tables.get("env", {}) and not had_environment:
            self.draft.tables["env"].pop("name", None)
        changed = self.draft.tables.get("evaluation", {}).get("env", {})
        for key in [key for key, value in changed.items() if key == "name" or str(value).lower() == "none"]:
            del changed[key]
        if idle := next(filter(ONLY_FOR_TRAINING.fullmatch, asked.origins), None):
            raise UserError(f"{origin}: {idle}: is for training, and does nothing to a saved agent.")
        self._chosen += [name for name in self.recipe().named_code() if name not in named]

    def make_agent(self, device: str) -> Agent:
        """With "auto", on a GPU if its run had one and this machine has one too."""
        recipe, source = self.recipe(), None
        if device not in ("cpu", "auto") and (problem := obstacle(device, self.spaces)):
            raise UserError(f'device: {problem}. Use "cpu" or "auto".')
        team = Team(device=playing_device(recipe, self.spaces) if device == "auto" else device)
        tables = ((it.algorithm, it.network, it.critic) for it in (recipe, *recipe.groups.values()))
        own = (choice for choices in tables for choice in choices if choice)
        self._require_trust(name for choice in own for name in choice.settings.named_code())
        self._require_trust(recipe.env.settings.named_transforms())
        with blame(self.draft), private_randomness():
            if recipe.algorithm.load().plans:
                source = self.source(recipe, recipe.env.settings)
            with WeightBudget(recipe):
                agent: Agent = recipe.implementation().make_agent(Setup(recipe, self.spaces, source, team))
        agent.preprocessing = recipe.env.settings.preprocessing()
        try:
            agent.load_state_dict(self.contents["agent"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"The agent of {self.folder} does not fit these settings: {error}") from error
        return agent

    def source(self, recipe: Recipe, settings: Any) -> EnvironmentSource:
        if (function := self.asked.env_function) is not None:
            self.draft.use_env(function)
        self._require_trust(settings.model_copy(update={"id": ""} if function else {}).named_code())
        with blame(self.draft, "env.id"):
            source = make_source(self.draft, recipe, settings)
            source.follow_spaces(self.spaces.raw)
        return source

    def _require_trust(self, names: Iterable[str]) -> None:
        if not self.is_trusted:
            refuse(self.folder, (name for name in names if name not in self._chosen))
