from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlplug import Arrays, Setup
from rlplug.kit import mask_scores
from rlplug_search.agent import SearchAgent, Thought
from rlplug_search.alphazero.network import PolicyAndValue
from rlplug_search.alphazero.search import Search
from rlplug_search.games.game import Position

MOST_TREES = 128


class AlphaZeroAgent(SearchAgent):
    """It searches from a `Position`. Given only an observation, it asks the network alone."""

    def __init__(self, setup: Setup, network: PolicyAndValue) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic, setup.environment)
        self.settings, self.network = setup.settings, network
        self._search: Search | None = None

    def think(self, starts: Sequence[Any]) -> list[Thought]:
        if not starts or not isinstance(starts[0], Position):
            return [self._glance(start) for start in starts]
        thoughts = []
        for first in range(0, len(starts), MOST_TREES):
            positions = starts[first : first + MOST_TREES]
            if self._search is None or len(self._search.budgets) < len(positions):
                assert self.game is not None
                self._search = Search(self.game, self.settings, len(positions), False)
                self._search.use(self.network)
            thoughts += self._search.think(positions)
        return thoughts

    def start(self, observation: Arrays, fork: Any) -> Arrays:
        return observation

    def as_function(self) -> tuple[Any, dict[str, Any]]:
        """The network alone."""

        def function(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            logits, values = self.network(inputs["observation"])
            return {"action": mask_scores(logits, inputs["action_mask"]).argmax(-1), "value": values}

        return function, {}

    def state_dict(self) -> dict[str, Any]:
        return self.network.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state)
        self._search = None

    def _glance(self, observation: Arrays) -> Thought:
        with torch.inference_mode():
            planes = torch.from_numpy(observation["observation"])[None].to(self.network.device)
            logits, value = (it.cpu() for it in self.network(planes))
        moves = np.flatnonzero(observation.get("action_mask", np.ones(logits.shape[1])))
        priors = logits[0, moves].double().softmax(0).numpy()
        return Thought(moves, priors, np.full(len(moves), float(value)), int(priors.argmax()))
