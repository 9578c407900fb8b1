"""From action values to actions."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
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


class RandomHolds(nn.Module):
    """Holds each random action for n steps, with a chance of about 1 / n^2 (Dabney et al., 2021).

    Actions that are drawn anew at each step cancel out, and never get far. The action and the steps
    that are left of it are recurrent state, in training only.
    """

    KEY = "held_action"

    def __init__(self, longest: int) -> None:
        super().__init__()
        self.longest, self._mean = longest, sum(1 / n for n in range(1, longest + 1))

    def forward(self, data: TensorDictBase, drawn: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Where to act at random [rows, 1], in about this share of all steps, and how.

        `drawn` [rows, size] is a new random action for each row, as floats.
        """
        held, left = drawn, torch.zeros_like(drawn[:, :1])
        if self.KEY in data:
            held, left = data[self.KEY][:, 1:], data[self.KEY][:, :1].masked_fill(data["is_init"], 0)
        chance = share / (share + self._mean * (1 - share))
        begins = torch.where(left < 1, torch.rand_like(left), 1) < chance
        left = torch.where(begins, torch.rand_like(left).clamp_min(1 / self.longest).reciprocal(), left)
        held = torch.where(begins, drawn, held)
        data["next", self.KEY] = torch.cat([(left - 1).clamp_min(0), held], 1)
        return left >= 1, held
