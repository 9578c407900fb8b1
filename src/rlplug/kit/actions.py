"""For methods that need one value for each whole action."""

from math import prod

import torch
from torch import Tensor, nn

from rlplug.contracts.spaces import Spaces
from rlplug.system.errors import UserError

MAX_JOINT_ACTIONS = 4096


class JointActions(nn.Module):
    """Numbers the `count` combinations of a multi-discrete action's parts. A plain one stays as it is."""

    strides: Tensor
    table: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        counts = spaces.action_counts
        self.count, self._is_plain = prod(counts), spaces.action_kind == "discrete"
        if self._is_plain:
            return
        if self.count > MAX_JOINT_ACTIONS:
            raise UserError(
                f"values each combination of {spaces.action_space}, up to {MAX_JOINT_ACTIONS:,}. "
                "An algorithm with a policy for each part has no such limit.",
                "algorithm.name",
            )
        strides = torch.tensor([prod(counts[part + 1 :]) for part in range(len(counts))])
        table = torch.arange(self.count)[:, None] // strides % torch.tensor(counts)
        self.register_buffer("strides", strides, persistent=False)
        self.register_buffer("table", table, persistent=False)

    def number(self, action: Tensor) -> Tensor:
        return action if self._is_plain else (action * self.strides).sum(-1)

    def action(self, number: Tensor) -> Tensor:
        return number if self._is_plain else nn.functional.embedding(number, self.table)

    def mask(self, mask: Tensor | None) -> Tensor | None:
        """From [..., parts, choices] to [..., count]."""
        if mask is None or self._is_plain:
            return mask
        return mask.gather(-1, self.table.T.expand(*mask.shape[:-1], -1)).all(-2)
