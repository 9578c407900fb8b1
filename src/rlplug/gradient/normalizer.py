"""Running standardisation of observations, and scaling of rewards."""

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug.contracts.learner import Team
from rlplug.contracts.spaces import Field

SPIKE = 30
REWARD_SPIKE = 1000  # wider, since a goal may well pay a hundred times what the way to it does
LARGEST = 1e15  # whose squares float32 can add up


class PixelScale(nn.Module):
    """From bytes to floats, so that each channel's range becomes [0, 1]."""

    low: Tensor
    factor: Tensor

    def __init__(self, pixel_range: list[list[int]] | None) -> None:
        super().__init__()
        self._is_usual = pixel_range is None
        if pixel_range is not None:
            low, high = torch.tensor(pixel_range, dtype=torch.float32)
            self.register_buffer("low", low, persistent=False)
            self.register_buffer("factor", 1 / (high - low).clamp_min(1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return (
            image.float().mul_(1 / 255) if self._is_usual else image.float().sub_(self.low).mul_(self.factor)
        )


class Normalizer(nn.Module):
    """Subtracts each element's mean, divides by a deviation and clips to [-5, 5].

    A vector's elements each have their own deviation. An image has one for all its pixels, tripled:
    most pixels hardly ever change, and the few that do would otherwise all be clipped.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, key: str, field: Field, to_floats: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.key, self.is_image, self._to_floats = key, field.is_image, to_floats
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(field.shape))
        self.register_buffer("variance", torch.ones(() if field.is_image else field.shape))

    def forward(self, observation: Tensor) -> Tensor:
        scale = (self.variance + 1e-8).rsqrt()
        return (observation - self.mean).mul_(scale / 3 if self.is_image else scale).clamp_(-5, 5)

    def observe(self, batch: TensorDictBase, team: Team) -> None:
        """Takes in a batch [environments, time], by Chan's rule for merging means and variances."""
        if self.is_image:  # consecutive frames are nearly alike, so one for each environment is enough
            samples = self._to_floats(batch[self.key][:, -1].to(self.mean.device, non_blocking=True))
        else:
            samples = self._without_spikes(batch[self.key].to(self.mean.device)).flatten(0, 1)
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

    def _without_spikes(self, samples: Tensor) -> Tensor:
        """One faulty reading would otherwise stay in the variance, and flatten its element, for ever.

        A value counts as at most `SPIKE` times the deviation so far, or what half the batch's steps reach.
        """
        reach = self.variance.sqrt()
        if self.count and ((samples - self.mean).abs_() <= SPIKE * reach).all():
            return samples
        samples = samples.clamp(-LARGEST, LARGEST)
        middle, reach = (
            (self.mean, reach) if self.count else (samples.flatten(0, 1).median(0).values, 0 * reach)
        )
        if usual_steps := samples.shape[1] // 2:
            reach = reach.maximum((samples - middle).abs_().amax(0).kthvalue(usual_steps, 0).values)
        limit = torch.where(reach > 0, SPIKE * reach, 1)  # what has never changed must be able to begin
        return samples.clamp(middle - limit, middle + limit)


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
        limit = REWARD_SPIKE * float(self.square) ** 0.5 if self.count else 0
        if abs(rewards).max() > limit:  # unless half the steps have such rewards, it is one faulty reading
            usual = np.sort(abs(rewards).max(1))[len(rewards) // 2 - 1] if len(rewards) > 1 else 0
            limit = min(max(limit, REWARD_SPIKE * float(usual)) or LARGEST, LARGEST)
            rewards = rewards.clip(-limit, limit)
        sums = np.empty(rewards.shape)
        for t, discounts in enumerate(self.gamma * ~starts):
            sums[t] = self.sums = discounts * self.sums + rewards[t]
        square = self.square.new_full((), np.square(sums).mean())
        if team.average:
            team.average(square)
        self.count += sums.size
        self.square.lerp_(square, sums.size / self.count)
