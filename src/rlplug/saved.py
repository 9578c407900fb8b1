"""An agent in a checkpoint: its weights, with the recipe and the spaces that rebuild it."""

from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from rlplug.agent import Agent
from rlplug.errors import UserError
from rlplug.evaluation import Evaluator, Score
from rlplug.job import Job, make_source
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.recipe.validation import blame, evaluation_env_settings, validate
from rlplug.run_folder import find_checkpoint, read_checkpoint
from rlplug.setup import Setup, private_randomness
from rlplug.spaces import Spaces
from rlplug.trust import is_own, refuse, signature


def pack_agent(job: Job, state: dict[str, Any], steps: int) -> dict[str, Any]:
    setup = job.setup
    packed = {
        "recipe": setup.recipe.tables(),
        "spaces": setup.spaces.to_data(),
        "agent": state,
        "steps": steps,
    }
    packed |= job.history
    return packed | {"signature": signature(packed)}


class SavedRun:
    """`asked` holds the plugins and the environment function that the user has passed."""

    def __init__(self, folder: Path, checkpoint: str | None, asked: Draft, trust: bool) -> None:
        self.folder, self.asked = folder, asked
        self.contents = contents = read_checkpoint(find_checkpoint(folder, checkpoint))
        self.is_trusted = trust or is_own(contents)
        self.steps: int = contents["steps"]
        self.spaces = Spaces.from_data(contents["spaces"])
        self.draft = Draft(str(folder), registry=asked.registry)
        self.draft.merge(contents["recipe"], self.draft.source)
        if (files := contents.get("plugin_files")) and not asked.registry.given:
            if not self.is_trusted:
                refuse(folder, files)
            self.draft.registry = asked.registry.including(files)

    def recipe(self) -> Recipe:
        return validate(self.draft, self.spaces)

    @cached_property
    def agent(self) -> Agent:
        setup = Setup(self.recipe(), self.spaces)
        if not self.is_trusted:
            own = (choice for choice in (setup.recipe.algorithm, setup.recipe.network) if choice)
            refuse(self.folder, (name for choice in own for name in choice.settings.named_code()))
        with blame(self.draft), private_randomness():
            agent: Agent = setup.recipe.algorithm.load().make_agent(setup)
        agent.load_state_dict(self.contents["agent"])
        return agent

    def evaluate(self, episodes: int | None, seed: int | None) -> Score:
        """With nothing changed, this repeats the run's final evaluation."""
        draft, spaces = self.draft, self.spaces
        for key, value in {"evaluation.episodes": episodes, "run.seed": seed}.items():
            if value is not None:
                draft.override(key, value, "option")
        if self.asked.env_function is not None:
            draft.use_env(self.asked.env_function)
        setup = Setup(recipe := self.recipe(), spaces)
        settings = evaluation_env_settings(recipe, draft)
        if not self.is_trusted:
            refuse(self.folder, recipe.named_code(has_env_function=draft.env_function is not None))
        with (
            blame(draft, "env.id"),
            closing(Evaluator(make_source(recipe, draft, settings), recipe.evaluation)) as evaluator,
        ):
            found = evaluator.open().spaces
            if (found.observations, found.action_space) != (spaces.observations, spaces.action_space):
                raise UserError(f"has {found}, and the agent was trained for {spaces}")
            return evaluator.score(self.agent, setup.seed("final evaluation"))
