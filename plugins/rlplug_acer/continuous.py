"""ACER for continuous actions. The policy's statistics are the means of a Gaussian of fixed deviation."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug import Setup
from rlplug.kit import orthogonal
from rlplug_acer.loss import Actor, Critic, Terms
from rlplug_acer.maths import correction_weight, retrace

ADVANTAGE_UNITS = 64


class GaussianActor(Actor):
    traceable = True

    def __init__(self, setup: Setup, size: int) -> None:
        super().__init__()
        self.std, self.is_bounded = setup.settings.std, setup.spaces.has_bounded_actions
        self.linear = orthogonal(nn.Linear(size, setup.spaces.action.shape[0]), 0.01)

    def forward(self, features: Tensor, mask: Tensor | None) -> Tensor:
        # Far beyond a bound all samples would be clipped alike, and nothing would bring the mean back.
        return self.linear(features).tanh() if self.is_bounded else self.linear(features)

    def act(self, statistics: Tensor, explores: bool) -> Tensor:
        return statistics + self.std * torch.randn_like(statistics) if explores else statistics

    def kl_gradient(self, statistics: Tensor, average: Tensor) -> Tensor:
        return (statistics - average) / self.std**2


class DuelingCritic(Critic):
    """The stochastic dueling network: Q is V + A(action) - the mean A of actions that the policy draws."""

    traceable = True

    def __init__(self, setup: Setup, size: int) -> None:
        super().__init__()
        self.settings = setup.settings
        self.value = orthogonal(nn.Linear(size, 1), 1.0)
        self.from_features = orthogonal(nn.Linear(size, ADVANTAGE_UNITS))
        self.from_action = orthogonal(nn.Linear(setup.spaces.action.shape[0], ADVANTAGE_UNITS, bias=False))
        self.advantage = orthogonal(nn.Linear(ADVANTAGE_UNITS, 1), 0.01)

    def forward(self, features: Tensor, statistics: Tensor) -> Tensor:
        return self.value(features)

    def terms(self, features: Tensor, statistics: Tensor, batch: TensorDictBase) -> Terms:
        settings, std = self.settings, self.settings.std
        noise = torch.randn((1 + settings.dueling_samples, *statistics.shape), device=statistics.device)
        # The action that was taken, a fresh one for the bias correction, and those that centre A.
        actions = torch.cat([batch["action"][None], statistics + std * noise])
        raw = self.advantage((self.from_features(features) + self.from_action(actions)).relu())
        state_value = self.value(features)
        taken_advantage, fresh_advantage = raw[:2] - raw[2:].mean(0)
        taken_value = state_value + taken_advantage
        with torch.no_grad():
            offsets = (actions[:2] - statistics) / std
            gaps = ((actions[:2] - batch["statistics"]) / std).square() - offsets.square()
            log_ratios = gaps.sum(-1, keepdim=True) / 2
            ratio, fresh_ratio = log_ratios.exp()
            traces = (log_ratios[0] / statistics.shape[-1]).exp().clamp(max=1)
            target = retrace(taken_value, traces, batch["next"], settings.gamma)
            uncut_target = retrace(taken_value, torch.ones_like(traces), batch["next"], settings.gamma)
            value_target = state_value + ratio.clamp(max=1) * (target - taken_value)
            ascent = ratio.clamp(max=settings.truncation) * (uncut_target - state_value) * offsets[0]
            ascent += correction_weight(fresh_ratio, settings.truncation) * fresh_advantage * offsets[1]
        errors = (taken_value - target).square() + (state_value - value_target).square()
        return Terms(ascent / std, errors, {"value": state_value.mean()})
