"""Advantage actor-critic on TorchRL's `A2CLoss`."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import A2CLoss

from rlplug import GradientLearner, Setup
from rlplug.kit import advantages
from rlplug_actor_critic import ActorCriticSettings
from rlplug_actor_critic.exploration import make_policy
from rlplug_actor_critic.heads import explained_variance, make_networks, with_bounds_loss
from rlplug_actor_critic.on_policy import OnPolicy, PolicyGate


class ActorCriticLoss(A2CLoss):
    """`A2CLoss` on the heads alone, after one pass through the trunks; the original makes up to four.

    Advantages come from the values that the collector stored, which the same weights produced.
    """

    traceable = True

    def __init__(self, trunks: nn.Module, actor: Any, critic: Any, settings: ActorCriticSettings) -> None:
        super().__init__(
            actor,
            critic,
            entropy_coeff=settings.entropy_weight,
            critic_coeff=settings.value_weight,
            loss_critic_type="l2",
            reduction=settings.reduction,
            functional=False,
        )
        self.entropy_bonus = True  # so that entropy is logged at a weight of 0 too
        self.trunks, self.settings, self.gate = trunks, settings, PolicyGate(settings.policy_starts)

    def weigh(self, advantage: Tensor) -> Tensor:
        """The weight of each action's log-probability. A variant may change it."""
        return advantage

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch, settings = batch.copy(), self.settings
        advantage = advantages(batch["state_value"], batch["next"], settings.gamma, settings.gae_lambda)
        batch["advantage"], batch["value_target"] = self.weigh(advantage), advantage + batch["state_value"]
        losses = super().forward(batch := self.trunks(batch)).set("value", batch["state_value"].mean())
        return self.gate(with_bounds_loss(losses, batch, self.actor_network, settings.bounds_weight))


class ActorCritic(OnPolicy):
    traceable = changes_only_tensors = True
    next_keys = ("state_value",)
    loss_class = ActorCriticLoss
    keeps_activations = True
    """Right only while each segment is learned from once, as it was seen. A subclass must say it again."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunks, actor, critic = make_networks(setup, vars(type(self)).get("keeps_activations", False))
        self.policy = make_policy(setup, trunks, actor, critic)
        self.loss = self.loss_class(trunks, actor, critic, setup.settings)

    def inspect(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        super().inspect(batch, learner)
        if batch.numel() > 1:
            advantage = self.segment_advantages(batch, self.settings.gae_lambda)
            learner.log("explained_variance", explained_variance(batch["state_value"], advantage))
