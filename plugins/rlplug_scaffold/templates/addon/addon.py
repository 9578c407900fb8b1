from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug import Addon, Setup, UserError

from . import NewNameSettings


class NewName(Addon):
    """Write any of `reward`, `loss`, `transform` and `metrics`. Parameters are trained and saved for you."""

    traceable = True  # it is tensor operations alone, so rlplug may record it as a fast graph

    def __init__(self, settings: NewNameSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if "observation" not in setup.spaces.observations:
            raise UserError("new-name needs an observation that is not all images", "algorithm.addons")
        (size,) = setup.spaces.observations["observation"].shape
        self.model = nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, size))

    def reward(self, segment: TensorDictBase) -> Tensor:
        """Added to each new step's reward for learning. Scores never include it."""
        return self.settings.weight * self.surprise(segment).tanh()

    def loss(self, batch: TensorDictBase, algorithm: Any) -> dict[str, Tensor]:
        return {"loss": self.surprise(batch).mean()}

    def surprise(self, steps: TensorDictBase) -> Tensor:
        change = steps["next", "observation"] - steps["observation"]
        return (self.model(steps["observation"]) - change).square().mean(-1, keepdim=True)
