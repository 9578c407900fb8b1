"""Running standardisation of observations, and scaling of rewards."""

import numpy as np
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
        samples = samples.to(self.mean.device, non_blocking=True)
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


class RewardScale(nn.Module):
    """Divides rewards by the root mean square of the discounted sum of past ones, and clips to [-10, 10].

    Their deviation, which others use, is 0 for a constant reward.
    """

    count: Tensor
    square: Tensor

    def __init__(self, gamma: float, num_envs: int) -> None:
        super().__init__()
        self.gamma = gamma
        self.sums = np.zeros(num_envs)
        """For each environment, over its episode so far."""
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("square", torch.ones(()))

    @property
    def scale(self) -> Tensor:
        return (self.square + 1e-12).sqrt()

    def forward(self, reward: Tensor) -> Tensor:
        return (reward / self.scale).clamp(-10, 10)

    def observe(self, batch: TensorDictBase, team: Team) -> None:
        rewards, starts = (batch[key].numpy(force=True)[..., 0].T for key in (("next", "reward"), "is_init"))
        sums = np.empty(rewards.shape)
        for t, discounts in enumerate(self.gamma * ~starts):
            sums[t] = self.sums = discounts * self.sums + rewards[t]
        square = self.square.new_full((), np.square(sums).mean())
        if team.average:
            team.average(square)
        self.count += sums.size
        self.square.lerp_(square, sums.size / self.count)
