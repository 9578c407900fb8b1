"""Running standardisation of observations."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug.learner import Team
from rlplug.spaces import Field


class Normalizer(nn.Module):
    """Subtracts each element's mean, divides by a deviation and clips to [-5, 5].

    A vector's elements each have their own deviation. An image has one for all its pixels, tripled:
    most pixels hardly ever change, and the few that do would otherwise all be clipped.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, key: str, field: Field) -> None:
        super().__init__()
        self.key, self.is_image = key, field.is_image
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(field.shape))
        self.register_buffer("variance", torch.ones(() if field.is_image else field.shape))

    def forward(self, observation: Tensor) -> Tensor:
        scale = (self.variance + 1e-8).rsqrt()
        return (observation - self.mean).mul_(scale / 3 if self.is_image else scale).clamp_(-5, 5)

    def observe(self, batch: TensorDictBase, team: Team) -> None:
        """Takes in a batch [environments, time], by Chan's rule for merging means and variances."""
        # Consecutive frames are nearly alike, so one for each environment is enough.
        samples = batch[self.key][:, -1] / 255 if self.is_image else batch[self.key].flatten(0, 1)
        mean = samples.mean(0)
        if team.average:
            team.average(mean)
        variance = (samples - mean).square_().mean(0)
        if team.average:
            team.average(variance)
        self.count += len(samples)
        weight = len(samples) / self.count
        shift = mean - self.mean
        self.mean += weight * shift
        spread = variance + (1 - weight) * shift.square()
        self.variance.lerp_(spread.mean() if self.is_image else spread, weight)
