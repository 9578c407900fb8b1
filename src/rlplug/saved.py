"""An agent in a checkpoint: its weights, with the recipe and the spaces that rebuild it."""

from contextlib import closing
from pathlib import Path
from typing import Any

from rlplug.agent import Agent
from rlplug.evaluation import Evaluator, Score
from rlplug.job import make_evaluation_source
from rlplug.recipe.files import Draft
from rlplug.recipe.validation import blame, validate
from rlplug.run_folder import find_checkpoint, read_checkpoint
from rlplug.setup import Setup, private_randomness
from rlplug.spaces import Spaces


def pack_agent(setup: Setup, state: dict[str, Any], steps: int) -> dict[str, Any]:
    return {"recipe": setup.recipe.tables(), "spaces": setup.spaces.to_data(), "agent": state, "steps": steps}


class SavedAgent:
    def __init__(self, folder: Path, checkpoint: str | None, overrides: dict[str, Any] | None = None) -> None:
        contents = read_checkpoint(find_checkpoint(folder, checkpoint))
        self.steps: int = contents["steps"]
        self.draft = Draft(str(folder))
        self.draft.merge(contents["recipe"], self.draft.source)
        for key, value in (overrides or {}).items():
            self.draft.override(key, value, "option")
        spaces = Spaces.from_data(contents["spaces"])
        self.setup = Setup(validate(self.draft, spaces), spaces)
        with blame(self.draft), private_randomness():
            self.agent: Agent = self.setup.recipe.algorithm.load().make_agent(self.setup)
        self.agent.load_state_dict(contents["agent"])

    def evaluate(self) -> Score:
        """With the saved recipe unchanged, this repeats the run's final evaluation."""
        recipe = self.setup.recipe
        with blame(self.draft, "env.id"):
            source = make_evaluation_source(recipe, self.draft)
            with closing(Evaluator(source, recipe.evaluation)) as evaluator:
                return evaluator.score(self.agent, self.setup.seed("final evaluation"))
