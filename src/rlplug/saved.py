"""An agent in a checkpoint: its weights, with the recipe and the spaces that rebuild it."""

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

from rlplug.agent import Agent
from rlplug.errors import UserError
from rlplug.evaluation import Evaluator, Score
from rlplug.job import make_source
from rlplug.recipe.files import Draft
from rlplug.recipe.validation import blame, evaluation_env_settings, validate
from rlplug.run_folder import find_checkpoint, read_checkpoint
from rlplug.setup import Setup, private_randomness
from rlplug.spaces import Spaces


def pack_agent(setup: Setup, state: dict[str, Any], steps: int) -> dict[str, Any]:
    return {"recipe": setup.recipe.tables(), "spaces": setup.spaces.to_data(), "agent": state, "steps": steps}


class SavedAgent:
    def __init__(self, folder: Path, checkpoint: str | None) -> None:
        contents = read_checkpoint(find_checkpoint(folder, checkpoint))
        self.steps: int = contents["steps"]
        self.draft = Draft(str(folder))
        self.draft.merge(contents["recipe"], self.draft.source)
        spaces = Spaces.from_data(contents["spaces"])
        self.setup = Setup(validate(self.draft, spaces), spaces)
        with blame(self.draft), private_randomness():
            self.agent: Agent = self.setup.recipe.algorithm.load().make_agent(self.setup)
        self.agent.load_state_dict(contents["agent"])

    def evaluate(self, env: Callable[..., Any] | None, episodes: int | None, seed: int | None) -> Score:
        """With nothing changed, this repeats the run's final evaluation."""
        draft, spaces = deepcopy(self.draft), self.setup.spaces
        for key, value in {"evaluation.episodes": episodes, "run.seed": seed}.items():
            if value is not None:
                draft.override(key, value, "option")
        if env is not None:
            draft.use_env(env)
        setup = Setup(recipe := validate(draft, spaces), spaces)
        with blame(draft, "env.id"):
            source = make_source(recipe, draft, evaluation_env_settings(recipe, draft))
            with closing(Evaluator(source, recipe.evaluation)) as evaluator:
                found = evaluator.open().spaces
                if (found.observations, found.action) != (spaces.observations, spaces.action) or (
                    found.action_counts != spaces.action_counts
                ):
                    raise UserError(f"has {found}, and the agent was trained for {spaces}")
                return evaluator.score(self.agent, setup.seed("final evaluation"))
