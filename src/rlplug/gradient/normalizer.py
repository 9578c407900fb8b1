"""Running standardisation of observations, and scaling of rewards."""

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug.contracts.learner import Team
from rlplug.contracts.spaces import Array, Field
from rlplug.kit.returns import discounted_sums

SPIKE = 30
REWARD_SPIKE = 1000  # wider, since a goal may well pay a hundred times what the way to it does
TINY = 1e-36  # a variance that counts as none, whatever the units
REWARD_LIMIT = 100  # which leaves alone any reward that comes once in 10,000 steps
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
    scale: Tensor
    """One over the deviation. For a vector it begins at 0, since nothing is known yet of its units."""

    def __init__(
        self,
        key: str,
        field: Field,
        to_floats: Callable[[Tensor], Tensor],
        goals: tuple[slice, slice] | None = None,
    ) -> None:
        super().__init__()
        self._goals = goals
        """The columns of an achieved goal, and of a desired one that replay may replace with it."""
        self.key, self.is_image, self._to_floats = key, field.is_image, to_floats
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(field.shape))
        self.register_buffer("variance", torch.ones(() if field.is_image else field.shape))
        self.register_buffer("scale", torch.ones(()) if field.is_image else torch.zeros(field.shape))

    def forward(self, observation: Tensor) -> Tensor:
        return (observation - self.mean).mul_(self.scale / 3 if self.is_image else self.scale).clamp_(-5, 5)

    def observe(self, batch: TensorDictBase, team: Team) -> None:
        """Takes in a batch [environments, time], by Chan's rule for merging means and variances."""
        count = int(self.count)
        if self.is_image:  # consecutive frames are nearly alike, so one for each environment is enough
            samples = self._to_floats(batch[self.key][:, -1].to(self.mean.device, non_blocking=True))
        else:
            samples = self._without_spikes(
                self._vectors(batch[self.key].to(self.mean.device)), count
            ).flatten(0, 1)
        mean = (samples - samples[0]).mean(0).add_(samples[0])  # exact for an element that never changes
        if team.average:
            team.average(mean)
        variance = (samples - mean).square_().mean(0)
        if team.average:
            team.average(variance)
        weight = len(samples) / (count + len(samples))
        spread = variance + (1 - weight) * (mean - self.mean).square_()
        self.mean.lerp_(mean, weight)
        self.variance.lerp_(spread.mean() if self.is_image else spread, weight)
        self.scale.copy_((self.variance + (1e-8 if self.is_image else TINY)).rsqrt_())
        # Last, so that no other worker builds on statistics that are not there yet.
        self.count += len(samples)

    def _vectors(self, observations: Tensor) -> Tensor:
        if self._goals is None:
            return observations
        relabelled = observations.clone()
        relabelled[..., self._goals[1]] = observations[..., self._goals[0]]
        return torch.cat([observations, relabelled])

    def _without_spikes(self, samples: Tensor, count: int) -> Tensor:
        """One faulty reading would otherwise stay in the variance, and flatten its element, for ever.

        A value counts as at most `SPIKE` times the deviation so far, or what half the batch's steps reach.
        """
        reach = self.variance.sqrt()
        if count and ((samples - self.mean).abs_() <= SPIKE * reach).all():
            return samples
        samples = samples.clamp(-LARGEST, LARGEST)
        middle, reach = (self.mean, reach) if count else (samples.flatten(0, 1).median(0).values, 0 * reach)
        distances = (samples - middle).abs_()
        if usual_steps := samples.shape[1] // 2:
            reach = reach.maximum(distances.amax(0).kthvalue(usual_steps, 0).values)
        # What has never changed must be able to begin.
        limit = SPIKE * reach.where(reach > 0, distances.where(distances > 0, LARGEST).amin((0, 1)))
        return samples.clamp(middle - limit, middle + limit)


class SetNormalizer(Normalizer):
    """All elements of a padded set share their statistics, and the padding stays 0."""

    def forward(self, observation: Tensor) -> Tensor:
        is_there = observation[..., :1]
        return torch.cat([is_there, super().forward(observation[..., 1:]) * is_there], -1)

    def _vectors(self, observations: Tensor) -> Tensor:
        """As many on every rank, however many there are."""
        elements, count = observations[observations[..., 0] > 0][:, 1:], 4 * observations.shape[:2].numel()
        elements = elements if len(elements) else self.mean[None]
        return elements[torch.arange(count) * len(elements) // count][None]


class RewardScale(nn.Module):
    """Divides rewards by the root mean square of the discounted sum of past ones, and clips them.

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
        return (self.square + TINY).sqrt()

    def forward(self, reward: Tensor) -> Tensor:
        return (reward / self.scale).clamp(-REWARD_LIMIT, REWARD_LIMIT)

    def fit(self, rewards: Array, starts: Array) -> None:
        """Takes its statistics from recorded steps, in their order."""
        sums = _discounted_sums(rewards[None].astype(np.float64), ~starts[None] * self.gamma, np.zeros(1))
        self.square.fill_(np.square(sums).mean())
        self.count.fill_(sums.size)

    def observe(self, batch: TensorDictBase, team: Team) -> None:
        rewards, starts = (batch[key].numpy(force=True)[..., 0] for key in (("next", "reward"), "is_init"))
        limit = REWARD_SPIKE * float(self.square) ** 0.5 if self.count else 0
        if abs(rewards).max() > limit:  # unless half the steps have such rewards, it is one faulty reading
            usual = np.sort(abs(rewards).max(0))[rewards.shape[1] // 2 - 1] if rewards.shape[1] > 1 else 0
            limit = min(max(limit, REWARD_SPIKE * float(usual)) or LARGEST, LARGEST)
            rewards = rewards.clip(-limit, limit)
        sums = _discounted_sums(rewards.astype(np.float64), ~starts * self.gamma, self.sums)
        square = self.square.new_full((), np.square(sums).mean())
        if team.average:
            team.average(square)
        self.square.lerp_(square, sums.size / (int(self.count) + sums.size))
        self.count += sums.size


def _discounted_sums(rewards: Array, discounts: Array, latest: Array) -> Array:
    """Over the past of [environments, time]. It goes on from `latest`, and updates that."""
    rewards[:, 0] += discounts[:, 0] * latest
    backwards = (torch.from_numpy(it[:, ::-1].copy()) for it in (rewards, discounts))
    sums = discounted_sums(*backwards).numpy()
    latest[:] = sums[:, 0]
    return sums
