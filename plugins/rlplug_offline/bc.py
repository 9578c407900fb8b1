"""Behaviour cloning: the actor of an actor-critic, fitted to the data's actions."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor
from torchrl.objectives import LossModule

from rlplug import Setup, Trunk
from rlplug_actor_critic.heads import make_actor
from rlplug_offline.learner import OfflineAlgorithm


def make_clone(setup: Setup) -> tuple[Trunk, Any]:
    trunk = Trunk(setup, "actor_features")
    return trunk, make_actor(trunk, setup.spaces, squashed_mean=setup.settings.squashed_mean)


def cloning_losses(actor: Any, batch: TensorDictBase) -> Tensor:
    """For each step. A number's mean gets a squared error, and its deviation follows the size of that."""
    distribution = actor.get_dist(batch)
    losses: Any = 0
    actions = batch["action"]
    if "logits" in batch:
        choices = getattr(distribution, "choices", distribution)
        count = batch["logits"].shape[-2] if "loc" in batch else 0
        losses = -choices.log_prob(actions[..., :count].long() if count else actions)
        actions = actions[..., count:]
    if "loc" in batch:
        squares = (batch["loc"] - actions).square()
        losses = losses + (
            squares + 0.01 * (batch["scale"].log() - (squares.detach().mean(0) + 1e-6).log() / 2).square()
        ).sum(-1)
    return losses


class BcLoss(LossModule):
    traceable = True

    def __init__(self, trunk: Trunk, actor: Any) -> None:
        super().__init__()
        self.trunk, self.actor = trunk, actor

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss_actor=cloning_losses(self.actor, self.trunk(batch.copy())).mean())


class Bc(OfflineAlgorithm):
    traceable = changes_only_tensors = True
    needs_rewards, headline = False, "loss_actor"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunk, actor = make_clone(setup)
        self.policy, self.loss = (
            TensorDictSequential(TensorDictSequential(trunk), actor),
            BcLoss(trunk, actor),
        )
