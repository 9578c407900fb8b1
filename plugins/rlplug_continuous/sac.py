"""Soft actor-critic (Haarnoja et al., 2018), in its second form, on TorchRL's `SACLoss`."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule, TensorDictModule
from tensordict.nn import ProbabilisticTensorDictSequential as Sequential
from torch import Tensor, nn
from torchrl.objectives import SACLoss

from rlplug import GradientLearner, Preprocessor, Schedule, Setup, Trunk
from rlplug.kit import SquashedGaussian
from rlplug_buffers.replay import ReplayAlgorithm
from rlplug_continuous import SacSettings
from rlplug_continuous.parts import Policy, followers, make_critics, make_history, weigh

ANCHOR_WEIGHT = 1.0
LEAST_LOG_SCALE = -3.0


class MeanAndLogScale(nn.Linear):
    traceable = True

    def forward(self, features: Tensor) -> Any:
        mean, log_scale = super().forward(features).chunk(2, -1)
        return mean, log_scale.clamp(-20, 2)


class SacLoss(SACLoss):
    """Each of the three losses reaches its own parameters only, so one optimiser can minimise their sum."""

    traceable = True

    def __init__(self, setup: Setup) -> None:
        settings: SacSettings = setup.settings
        history = make_history(setup)
        critics, (size,) = make_critics(setup, history), setup.spaces.action.shape
        trunk, parameters = Trunk(setup, preprocessed=True), ["loc", "log_scale"]
        actor = Sequential(
            trunk,
            TensorDictModule(MeanAndLogScale(trunk.size, 2 * size), [trunk.name], parameters),
            ProbabilisticTensorDictModule(
                parameters,
                ["action"],
                distribution_class=SquashedGaussian,
                default_interaction_type=InteractionType.RANDOM,
            ),
        )
        super().__init__(
            actor,
            critics,
            loss_function="l2",
            alpha_init=settings.temperature,
            fixed_alpha=not settings.learn_temperature,
            target_entropy=-float(size) if settings.target_entropy is None else settings.target_entropy,
            reduction="none",
            scalar_output_mode="exclude",
            use_prioritized_weights=False,
            # Batching the two critics adds transposed copies, which only a GPU or a compiler makes up for.
            deactivate_vmap=setup.team.device == "cpu" and setup.recipe.run.compile != "native",
        )
        self.make_value_estimator(gamma=settings.gamma)
        self.target_entropy  # noqa: B018 - made on first use, which should not be in a recording
        self.preprocessor, self.history = Preprocessor(setup), history
        self.anchor = Schedule(1, 0, settings.anchor_steps)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self.preprocessor(batch.copy())
        batch = self.history(batch) if self.history else batch
        critic_losses, errors = self.qvalue_v2_loss(batch)
        batch = self.history.for_actor(batch) if self.history else batch
        actor_losses, sampled = self.actor_loss(batch)
        if self.anchor.steps:
            drift = (batch["loc"].tanh() - batch["action"]).square() + (2 * batch["log_scale"]).exp()
            actor_losses = actor_losses + ANCHOR_WEIGHT * self.anchor.value**4 * drift.sum(-1)
        return TensorDict(
            loss_critic=weigh(critic_losses, batch) / 2,
            loss_actor=actor_losses.mean(),
            loss_temperature=self.alpha_loss(sampled["log_prob"]).mean(),
            temperature=self._alpha,
            entropy=-sampled["log_prob"].mean(),
            priority=errors["td_error"],
        )


class Sac(ReplayAlgorithm):
    traceable = changes_only_tensors = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.loss = SacLoss(setup)
        self.policy = Policy(setup, self.loss, is_trusted=bool(self.settings.anchor_steps))
        self._targets = followers(self.loss, "qvalue_network")

    @classmethod
    def adapted(cls, setup: Setup, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """From a cloned actor, whose mean is a tanh too. The critics start anew."""
        trunk, head = "module.0.module.0.", "module.1.module.0."
        if f"{head}log_scale" not in state or not setup.settings.anchor_steps:
            return state
        places = {f"{trunk}network.": "actor.module.0.network.", f"{trunk}normalizers.": "preprocessor."}
        taken = {
            key.replace(old, new): it
            for old, new in places.items()
            for key, it in state.items()
            if key.startswith(old)
        }
        weight, log_scale = state[f"{head}mean.weight"], state[f"{head}log_scale"].clamp_min(LEAST_LOG_SCALE)
        taken["actor.module.1.module.weight"] = torch.cat([weight, torch.zeros_like(weight)])
        taken["actor.module.1.module.bias"] = torch.cat([state[f"{head}mean.bias"], log_scale])
        return own | taken

    def learn_from(self, sample: TensorDictBase, learner: GradientLearner) -> Tensor | None:
        priorities = super().learn_from(sample, learner)
        for targets in self._targets:
            targets.step(self.settings.target_rate)
        return priorities
