"""Adaptive normalisation of targets (van Hasselt et al., 2016)."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug import Team


class PopArt(nn.Module):
    """The networks give (Q - mean) / scale, where both follow the targets."""

    traceable = True
    mean: Tensor
    scale: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, normalized: Tensor) -> Tensor:
        return self.mean + self.scale * normalized

    def reward(self, reward: Tensor, discount: Tensor) -> Tensor:
        """The reward with which an ordinary target, on normalised values, is the normalised target."""
        return (reward + (discount - 1) * self.mean) / self.scale

    @torch.no_grad()
    def adapt(self, normalized_targets: Tensor, last_layers: list[list[TensorDictBase]], team: Team) -> None:
        """Moves the statistics, and then the last layers so that no Q changes.

        `last_layers` has the parameters of each stream of each network. The first stream takes the shift.
        """
        moments = torch.stack([normalized_targets.mean(), normalized_targets.square().mean()])
        if team.average:
            team.average(moments)
        shift, square = self.rate * moments
        growth = (1 - self.rate + square - shift.square()).clamp_min((1e-4 / self.scale).square()).sqrt()
        self.mean += self.scale * shift
        self.scale *= growth
        for streams in last_layers:
            streams[0]["bias"].sub_(shift)
            for stream in streams:
                for parameter in stream.values():
                    parameter.div_(growth)
