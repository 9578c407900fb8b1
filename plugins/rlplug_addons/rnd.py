"""Random network distillation: a predictor of a fixed random network errs most where it has seldom been."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug import Addon, Preprocessor, Setup, Trunk
from rlplug.kit import orthogonal
from rlplug_addons import RndSettings

LEARNED_SHARE = 4  # it learns from one step in so many, as in the paper, or novelty would wear off too soon
STEPS_AVERAGED = 5000


class Rnd(Addon):
    """Both networks are of the recipe's kind. The bonus is the error over the recent errors' size."""

    traceable = True
    square: Tensor
    steps: Tensor
    largest_reward: Tensor

    def __init__(self, settings: RndSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.preprocessor = Preprocessor(setup, normalize=True)
        trunks = [Trunk(setup, preprocessed=True, remembers=False) for _ in range(2)]
        self.trunks = nn.ModuleList(trunks)
        self.heads = nn.ModuleList(orthogonal(nn.Linear(it.size, settings.features), 1) for it in trunks)
        self.trunks[0].requires_grad_(False)
        self.heads[0].requires_grad_(False)
        self._keys = [*setup.spaces.observations, *setup.spaces.parts]
        for name in ("square", "steps", "largest_reward"):
            self.register_buffer(name, torch.zeros(1))

    def reward(self, segment: TensorDictBase) -> Tensor:
        errors, count = self._errors(segment["next"].select(*self._keys)), segment.numel()
        self.steps.copy_((self.steps + count).clamp_max(max(STEPS_AVERAGED, count)))
        self.square.lerp_(errors.square().mean()[None], count / self.steps)
        self.largest_reward.copy_(self.largest_reward.maximum(segment["next", "reward"].abs().amax()))
        unit = self.largest_reward.where(self.largest_reward > 0, 1)
        return (errors * (self.square + 1e-20).rsqrt()).clamp_max(10) * unit * self.settings.weight

    def loss(self, batch: TensorDictBase, algorithm: Any) -> dict[str, Tensor]:
        return {"loss": self._errors(batch.select(*self._keys).reshape(-1)[::LEARNED_SHARE]).mean()}

    def _errors(self, observations: TensorDictBase) -> Tensor:
        seen = self.preprocessor(observations)
        fixed, predicted = (
            head(trunk(seen)["features"]) for trunk, head in zip(self.trunks, self.heads, strict=True)
        )
        return (predicted - fixed).square().mean(-1, keepdim=True)
