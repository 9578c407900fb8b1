"""From action values to actions."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, exploration_type

from rlplug.kit.layers import mask_scores
from rlplug.kit.modes import is_trained_agent
from rlplug.kit.schedule import Schedule


def sometimes_random(
    action: Tensor, values: Tensor, allowed: Tensor | None, epsilon: Tensor | float
) -> Tensor:
    """`action` or, with chance `epsilon`, any allowed one of those that `values` [..., actions] scores."""
    any_action = mask_scores(torch.rand_like(values), allowed).argmax(-1)
    return torch.where(torch.rand(any_action.shape, device=values.device) < epsilon, any_action, action)


class EpsilonGreedy(TensorDictModuleBase):
    """Writes "action" and "state_value" from "action_value", and obeys "action_mask".

    A trained agent that is asked to explore does so with the schedule's last epsilon.
    """

    def __init__(self, epsilon: Schedule) -> None:
        super().__init__()
        self.in_keys, self.out_keys = (
            ["action_value", "action_mask"],
            ["action_value", "action", "state_value"],
        )
        self.epsilon = epsilon

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        allowed = data.get("action_mask", None)
        data["action_value"] = values = mask_scores(data["action_value"], allowed)
        data["state_value"], action = values.amax(-1, keepdim=True), values.argmax(-1)
        if exploration_type() == ExplorationType.RANDOM:
            action = sometimes_random(
                action, values, allowed, self.epsilon.end if is_trained_agent() else self.epsilon.value
            )
        return data.set("action", action)
