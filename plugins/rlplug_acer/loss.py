"""What ACER's loss is for every kind of action."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type
from torchrl.objectives import LossModule

from rlplug import Preprocessor, Setup, Trunk, is_trained_agent, shares_trunk
from rlplug_acer.maths import trust_region


class Terms(NamedTuple):
    ascent: Tensor
    """The policy gradient, with respect to the policy's statistics."""
    errors: Tensor
    """The critic's squared errors."""
    metrics: dict[str, Tensor]


class Actor(nn.Module, ABC):
    """From features and a mask to the statistics of the policy."""

    @abstractmethod
    def act(self, statistics: Tensor, explores: bool) -> Tensor: ...

    @abstractmethod
    def kl_gradient(self, statistics: Tensor, average: Tensor) -> Tensor:
        """Of KL(average || policy), with respect to the statistics."""


class Critic(nn.Module, ABC):
    """From features and statistics to the state's value."""

    def describe(self, features: Tensor, statistics: Tensor) -> dict[str, Tensor]:
        """What a trained agent can tell of each action."""
        return {}

    @abstractmethod
    def terms(self, features: Tensor, statistics: Tensor, batch: TensorDictBase) -> Terms:
        """`batch` has the behaviour's "statistics", and the current ("next", "state_value")."""


class ActorNetwork(nn.Module):
    """All that the average policy has its own copy of."""

    traceable = True

    def __init__(self, trunk: Trunk, head: Actor) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head

    def forward(self, data: TensorDictBase) -> Tensor:
        return self.head(self.trunk(data)[self.trunk.name], data.get("action_mask", None))


class AcerPolicy(TensorDictModuleBase):
    traceable = True

    def __init__(self, setup: Setup, actor: type[Actor], critic: type[Critic]) -> None:
        super().__init__()
        self.in_keys, self.out_keys = list(setup.spaces.fields), ["action", "statistics", "state_value"]
        self.preprocessor = Preprocessor(setup)
        trunk, self.critic_trunk = Trunk(setup, preprocessed=True), None
        if not shares_trunk(setup):
            self.critic_trunk = Trunk(setup, "critic_features", is_critic=True, preprocessed=True)
        self.actor = ActorNetwork(trunk, actor(setup, trunk.size))
        self.critic = critic(setup, (self.critic_trunk or trunk).size)

    def evaluate(self, seen: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The critic's features and the actor's statistics, for preprocessed observations."""
        statistics = self.actor(seen)
        return seen["features"] if self.critic_trunk is None else self.critic_trunk(seen)[
            "critic_features"
        ], statistics

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        seen = self.preprocessor(data.copy())
        features, statistics = self.evaluate(seen)
        if "next" in seen:  # recurrent state
            data["next"] = seen["next"]
        data["statistics"], data["state_value"] = statistics, self.critic(features, statistics)
        if is_trained_agent():
            data.update(self.critic.describe(features, statistics))
        return data.set(
            "action", self.actor.head.act(statistics, exploration_type() == ExplorationType.RANDOM)
        )


class AcerLoss(LossModule):
    traceable = True
    actor_network: Any
    actor_network_params: Any
    target_actor_network_params: Any
    """The average policy."""

    def __init__(self, policy: AcerPolicy, settings: Any) -> None:
        super().__init__()
        self.policy, self.settings = policy, settings
        self.convert_to_functional(policy.actor, "actor_network", create_target_params=True)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        policy, settings = self.policy, self.settings
        batch = policy.preprocessor(batch.copy())
        with (
            torch.no_grad(),
            self.target_actor_network_params.to_module(policy.actor, preserve_module_state=False),
        ):
            average = policy.actor(batch.copy())
        features, statistics = policy.evaluate(batch)
        with torch.no_grad():
            # One step on from each, with any memory that the pass above has left under "next".
            after = batch["next"].set("is_init", torch.zeros_like(batch["is_init"])).reshape(-1)
            batch["next", "state_value"] = policy.critic(*policy.evaluate(after)).view(*batch.shape, 1)
        ascent, errors, metrics = policy.critic.terms(features, statistics.detach(), batch)
        if settings.trust_region:
            kl_gradient = policy.actor.head.kl_gradient(statistics.detach(), average)
            ascent = trust_region(ascent, kl_gradient, settings.trust_region)
        return TensorDict(
            # Its value means nothing. Its gradient carries `ascent` back to the weights.
            loss_objective=-(ascent * statistics).sum(-1).mean(),
            loss_critic=settings.value_weight * errors.mean(),
            **metrics,
        )
