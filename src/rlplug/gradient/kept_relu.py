"""Spares an algorithm that learns from each segment once the forward pass that acting has made."""

from typing import Any

import torch
from torch import Tensor, nn


class _RecalledReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, before: Tensor, after: Tensor) -> Tensor:
        context.save_for_backward(after)
        return after.view_as(after)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(gradient, context.saved_tensors[0], 0), None


class KeptReLU(nn.Module):
    """A ReLU whose output, kept from acting, can stand in for the costly layer before it in learning.

    The layer's result is then unused, so a traced graph leaves it out and keeps only its backward pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Tensor] | None = None
        self.recalled: Tensor | None = None

    def forward(self, before: Tensor) -> Tensor:
        # Kept with channels last, which is how convolutions lay out their results.
        if self.recalled is not None:
            return _RecalledReLU.apply(before, self.recalled.movedim(-1, 1))
        after = before.relu_()
        if self.kept is not None:
            self.kept.append(after.movedim(1, -1))
        return after
