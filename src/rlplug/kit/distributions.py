"""Action distributions with few operations and no checks of values, which would stop a trace."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution


class Categorical(Distribution):
    """Over the last dimension of `logits`. With `joint`, the one before it lists independent parts."""

    def __init__(self, logits: Tensor, joint: bool = False) -> None:
        self.logits, self.joint = logits, joint
        self.log_probs = logits.log_softmax(-1)
        super().__init__(logits.shape[: -2 if joint else -1], validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    deterministic_sample = mode

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """By the Gumbel-max trick."""
        noise = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_()
        return (self.logits.detach() - noise.log_()).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._total(self.log_probs.gather(-1, value.unsqueeze(-1)).squeeze(-1))

    def entropy(self) -> Tensor:
        return -self._total((self.log_probs.exp() * self.log_probs).sum(-1))

    def _total(self, parts: Tensor) -> Tensor:
        return parts.sum(-1) if self.joint else parts


class Gaussian(Distribution):
    """Independent normal variables along the last dimension."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.loc

    mean = deterministic_sample = mode

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.loc.addcmul(
            self.scale, torch.randn((*sample_shape, *self.loc.shape), device=self.loc.device)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        each = -0.5 * ((value - self.loc) / self.scale).square() - self.scale.log()
        return (each - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.scale.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


class Mixed(Distribution):
    """Independent choices and then normal numbers, in one vector of floats."""

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.choices, self.amounts = Categorical(logits, joint=True), Gaussian(loc, scale)
        self._sizes = [logits.shape[-2], loc.shape[-1]]
        super().__init__(loc.shape[:-1], torch.Size([sum(self._sizes)]), validate_args=False)

    @property
    def mode(self) -> Tensor:
        return torch.cat([self.choices.mode.float(), self.amounts.mode], -1)

    deterministic_sample = mode

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.cat([self.choices.sample(sample_shape).float(), self.amounts.sample(sample_shape)], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        choices, amounts = value.split(self._sizes, -1)
        return self.choices.log_prob(choices.long()) + self.amounts.log_prob(amounts)

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.amounts.entropy()


class SquashedGaussian(Distribution):
    """The tanh of a `Gaussian` (Haarnoja et al., 2018). It scores only its own samples, as it draws them."""

    has_rsample = True

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        self.loc, self.log_scale = loc, log_scale
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.loc.tanh()

    deterministic_sample = mode

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample_and_log_prob(sample_shape)[0]

    def rsample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Tensor, Tensor]:
        noise = torch.randn((*sample_shape, *self.loc.shape), device=self.loc.device)
        raw = self.loc.addcmul(self.log_scale.exp(), noise)
        # The logarithm of tanh's slope is 2 (log 2 - x - softplus(-2 x)), which stays finite far out.
        each = 2 * (raw + torch.nn.functional.softplus(-2 * raw)) - 0.5 * noise.square() - self.log_scale
        return raw.tanh(), each.sum(-1) - raw.shape[-1] * math.log(4 * math.sqrt(2 * math.pi))
