"""Advantage actor-critic on TorchRL's `A2CLoss`."""

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.objectives import A2CLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from rlplug import GradientAlgorithm, Setup, Trunk
from rlplug.kit import orthogonal
from rlplug_actor_critic import ActorCriticSettings
from rlplug_actor_critic.heads import make_actor


class ActorCriticLoss(A2CLoss):
    """`A2CLoss` on the heads alone, after one pass through the trunks; the original makes up to four.

    Advantages come from the values that the collector stored, which the same weights produced.
    """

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
        self.trunks, self.settings = trunks, settings

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch, after = batch.copy(), batch["next"]
        batch["advantage"], batch["value_target"] = generalized_advantage_estimate(
            self.settings.gamma,
            self.settings.gae_lambda,
            batch["state_value"],
            after["state_value"],
            after["reward"],
            after["done"],
            after["terminated"],
        )
        return super().forward(self.trunks(batch)).set("value", batch["state_value"].mean())


class ActorCritic(GradientAlgorithm):
    traceable = True
    next_keys = ("state_value",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings: ActorCriticSettings = setup.settings
        shared = setup.spaces.has_images if settings.shared_trunk is None else settings.shared_trunk
        names = ["features"] if shared else ["actor_features", "critic_features"]
        trunks = [Trunk(setup, name, keep_activations=True) for name in names]
        actor = make_actor(trunks[0], setup.spaces, settings.variance)
        critic = TensorDictModule(orthogonal(nn.Linear(trunks[-1].size, 1), 1.0), names[-1:], ["state_value"])
        body = TensorDictSequential(*trunks)
        self.policy = TensorDictSequential(body, actor, critic)
        self.loss = ActorCriticLoss(body, actor, critic, settings)
