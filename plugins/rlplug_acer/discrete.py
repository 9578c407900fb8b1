"""ACER for discrete actions. The policy's statistics are its probabilities."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug import Setup
from rlplug.kit import Categorical, JointActions, mask_scores, orthogonal
from rlplug_acer.loss import Actor, Critic, Terms
from rlplug_acer.maths import TINY, correction_weight, retrace


class DiscreteActor(Actor):
    traceable = True

    def __init__(self, setup: Setup, size: int) -> None:
        super().__init__()
        self.joint = JointActions(setup.spaces)
        self.linear = orthogonal(nn.Linear(size, self.joint.count), 0.01)

    def forward(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return mask_scores(self.linear(features), self.joint.mask(mask)).softmax(-1)

    def act(self, statistics: Tensor, explores: bool) -> Tensor:
        return self.joint.action(
            Categorical(statistics.log()).sample() if explores else statistics.argmax(-1)
        )

    def kl_gradient(self, statistics: Tensor, average: Tensor) -> Tensor:
        return -average / (statistics + TINY)


class DiscreteCritic(Critic):
    traceable = True

    def __init__(self, setup: Setup, size: int) -> None:
        super().__init__()
        self.settings, self.joint = setup.settings, JointActions(setup.spaces)
        self.linear = orthogonal(nn.Linear(size, self.joint.count), 1.0)

    def forward(self, features: Tensor, statistics: Tensor) -> Tensor:
        return (statistics * self.linear(features)).sum(-1, keepdim=True)

    def describe(self, features: Tensor, statistics: Tensor) -> dict[str, Tensor]:
        return {"probs": statistics, "action_value": self.linear(features)}

    def terms(self, features: Tensor, statistics: Tensor, batch: TensorDictBase) -> Terms:
        settings, taken = self.settings, self.joint.number(batch["action"]).unsqueeze(-1)
        values = self.linear(features)
        taken_value = values.gather(-1, taken)
        with torch.no_grad():
            state_value = (statistics * values).sum(-1, keepdim=True)
            ratios = statistics / batch["statistics"].clamp_min(TINY)
            ratio = ratios.gather(-1, taken)
            target = retrace(taken_value, ratio.clamp(max=1), batch["next"], settings.gamma)
            # By the probabilities, the gradient of log pi(a) is 1 / pi(a), and pi(a) times it is 1.
            ascent = correction_weight(ratios, settings.truncation) * (values - state_value)
            weight = ratio.clamp(max=settings.truncation) / statistics.gather(-1, taken).clamp_min(TINY)
            ascent = ascent.scatter_add(-1, taken, weight * (target - state_value))
            surprises = -statistics.clamp_min(TINY**2).log()
            ascent = ascent + settings.entropy_weight * (surprises - 1)
        entropy = (statistics * surprises).sum(-1).mean()
        return Terms(
            ascent, (taken_value - target).square(), {"value": state_value.mean(), "entropy": entropy}
        )
