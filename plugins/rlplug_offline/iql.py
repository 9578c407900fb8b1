"""Implicit Q-learning (Kostrikov et al., 2022), which never values an action that the data lacks."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rlplug import GradientLearner, Preprocessor, Setup, Trunk
from rlplug.kit import Follower, JointActions, orthogonal
from rlplug_offline.bc import cloning_losses, make_clone
from rlplug_offline.learner import OfflineAlgorithm

LARGEST_WEIGHT = 100


class TwinQ(nn.Module):
    """Gives both critics' values of the batch's actions, as [2, batch, 1]."""

    traceable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.joint = JointActions(setup.spaces) if setup.spaces.action_counts else None
        options = {"is_critic": True, "reads_action": self.joint is None, "preprocessed": True}
        trunks = [Trunk(setup, **options) for _ in range(2)]  # type: ignore[arg-type]
        self.trunks = nn.ModuleList(trunks)
        self.heads = nn.ModuleList(nn.Linear(it.size, self.joint.count if self.joint else 1) for it in trunks)

    def forward(self, seen: TensorDictBase) -> Tensor:
        values = [
            head(trunk(seen.copy())["features"]) for trunk, head in zip(self.trunks, self.heads, strict=True)
        ]
        if self.joint is not None:
            values = [it.gather(-1, self.joint.number(seen["action"])[..., None]) for it in values]
        return torch.stack(values)


class IqlLoss(LossModule):
    """TorchRL's `IQLLoss` and `DiscreteIQLLoss` in one, with each network run once for each of its inputs."""

    traceable = True
    critics: TwinQ

    def __init__(self, setup: Setup, policy: Any, value: Any) -> None:
        super().__init__()
        self.settings, self.policy, self.value, self.preprocessor = (
            setup.settings,
            policy,
            value,
            Preprocessor(setup),
        )
        self.convert_to_functional(TwinQ(setup), "critics", create_target_params=True)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        settings, (trunk, actor), after = self.settings, self.policy, batch["next"]
        seen = self.preprocessor(batch.exclude("next"))
        with torch.no_grad():
            with self.target_critics_params.to_module(self.critics, preserve_module_state=False):
                settled = self.critics(seen).amin(0)
            targets = (
                after["reward"]
                + settings.gamma * ~after["terminated"] * self.value(after.copy())["state_value"]
            )
        values = self.value(batch.copy())["state_value"]
        advantages = settled - values
        shares = torch.where(advantages > 0, settings.expectile, 1 - settings.expectile)
        weights = (settings.sharpness * advantages.detach()).exp().clamp(max=LARGEST_WEIGHT)[..., 0]
        return TensorDict(
            loss_value=(shares * advantages.square()).mean(),
            loss_critic=(self.critics(seen) - targets).square().mean(),
            loss_actor=(weights * cloning_losses(actor, trunk(batch.copy()))).mean(),
            value=values.mean(),
        )


class Iql(OfflineAlgorithm):
    """Its policy is an actor-critic's, which can so start from it."""

    traceable = changes_only_tensors = True
    headline = "value"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        (trunk, actor), own = make_clone(setup), Trunk(setup, "critic_features", is_critic=True)
        head = TensorDictModule(orthogonal(nn.Linear(own.size, 1), 0.01), [own.name], ["state_value"])
        self.policy = TensorDictSequential(TensorDictSequential(trunk, own), actor, head)
        self.loss = IqlLoss(setup, nn.ModuleList([trunk, actor]), TensorDictSequential(own, head))
        self._targets = Follower(self.loss, "critics")

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        learner.update(batch)
        self._targets.step(self.settings.target_rate)
