"""Early exploration that gets further than a new sample at each step does."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl.envs import ExplorationType, exploration_type

from rlplug import Schedule, Setup, UserError, is_trained_agent
from rlplug.kit import Categorical, Gaussian, RandomHolds


class HeldNoise(TensorDictModuleBase):
    """Samples the action again, from noise that may be held. Each sample still follows the policy."""

    traceable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.kind = setup.spaces.action_kind
        if self.kind == "mixed":
            raise UserError("should be 1 for actions that are partly discrete", "algorithm.longest_hold")
        self.in_keys = ["loc", "scale"] if self.kind == "continuous" else ["logits"]
        self.out_keys = ["action", "action_log_prob"]
        self.holds = RandomHolds(setup.settings.longest_hold)
        self.share = Schedule(1, 0, setup.settings.exploration_steps)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if exploration_type() != ExplorationType.RANDOM or is_trained_agent():
            return data
        first = data[self.in_keys[0]]
        drawn = (
            torch.randn_like(first) if self.kind == "continuous" else torch.empty_like(first).exponential_()
        )
        is_held, held = self.holds(data, drawn.flatten(1), self.share.value)
        noise = held.where(is_held, drawn.flatten(1)).view_as(first)
        if self.kind == "continuous":
            distribution: Any = Gaussian(first, data["scale"])
            action = first.addcmul(data["scale"], noise)
        else:
            distribution = Categorical(first, self.kind == "multi-discrete")
            action = (first - noise.log()).argmax(-1)
        return data.update({"action": action, "action_log_prob": distribution.log_prob(action)})


def make_policy(setup: Setup, *networks: Any) -> TensorDictSequential:
    return TensorDictSequential(*networks, *([HeldNoise(setup)] if setup.settings.longest_hold > 1 else []))
