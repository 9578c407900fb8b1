"""The scalar and the distributional loss. Besides "loss", each gives every transition's "priority"."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType
from torchrl.objectives import DQNLoss
from torchrl.objectives.value import TD0Estimator

from rlplug_dqn import DqnSettings
from rlplug_dqn.pop_art import PopArt


class _KeptTargets(TD0Estimator):
    """`DQNLoss` shows only squared errors, and Pop-Art needs the targets."""

    traceable = True

    @torch.no_grad()
    def value_estimate(self, *args: Any, **kwargs: Any) -> Tensor:
        self.targets: Tensor = super().value_estimate(*args, **kwargs)
        return self.targets

    def take_targets(self) -> Tensor:
        targets = self.targets
        del self.targets
        return targets


class QLoss(DQNLoss):
    traceable = True

    def __init__(self, network: Any, settings: DqnSettings, pop_art: PopArt | None) -> None:
        super().__init__(
            network,
            loss_function="smooth_l1" if settings.loss == "huber" else "l2",
            delay_value=settings.target_period > 0,
            double_dqn=settings.double,
            action_space="categorical",
            reduction="none",
            # TorchRL divides by the sum of the weights, which undoes part of their correction.
            use_prioritized_weights=False,
        )
        self.settings, self.pop_art = settings, pop_art
        self.deterministic_sampling_mode = ExplorationType.RANDOM  # so that noisy layers have their noise
        self.make_value_estimator(_KeptTargets(gamma=settings.gamma, value_network=network))
        self._has_update_associated["value_network"] = True  # by `copy_to_target`

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self._numbered(batch)
        if self.pop_art is not None:
            batch["next", "reward"] = self.pop_art.reward(batch["next", "reward"], self._discount(batch))
        losses = super().forward(batch)["loss"]
        errors = batch["td_error"].squeeze(-1).sqrt()
        return self._results(losses, errors, batch).set(
            "target", self.value_estimator.take_targets().squeeze(-1)
        )

    @torch.no_grad()
    def copy_to_target(self) -> None:
        """Buffers are copied too, which TorchRL's `HardUpdate` leaves out."""
        for key, source in self.value_network_params.items(True, True):
            self.target_value_network_params[key].copy_(source)

    def _numbered(self, batch: TensorDictBase) -> TensorDictBase:
        return batch.copy().set("action", self.value_network[-1].joint.number(batch["action"]))

    def _discount(self, batch: TensorDictBase) -> Tensor:
        return self.settings.gamma ** batch["steps_to_next_obs"] * ~batch["next", "terminated"]

    def _results(self, losses: Tensor, priorities: Tensor, batch: TensorDictBase) -> TensorDictBase:
        weighted = losses * batch["priority_weight"]
        loss = weighted.sum() if self.settings.reduction == "sum" else weighted.mean()
        return TensorDict(loss=loss, priority=priorities)


class DistributionalQLoss(QLoss):
    """The cross-entropy of Bellemare et al. (2017), which is also the priority.

    It agrees with TorchRL's `DistributionalDQNLoss`, which cannot be traced and has Double always on.
    """

    traceable = True

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self._numbered(batch)
        with torch.no_grad():
            with self.target_value_network_params.to_module(self.value_network, preserve_module_state=False):
                after = self.value_network(batch["next"].copy())
            chooser = self.value_network(batch["next"].copy()) if self.double_dqn else after
            support = self.value_network[-1].support
            returns = batch["next", "reward"] + self._discount(batch) * support
            target = project(_of_action(after["log_probs"], chooser["action"]).exp(), returns, self.settings)
        log_probs = _of_action(self.value_network(batch.copy())["log_probs"], batch["action"])
        losses = -(target * log_probs).sum(-1)
        return self._results(losses, losses.detach(), batch)


def project(probabilities: Tensor, returns: Tensor, settings: DqnSettings) -> Tensor:
    """Splits the probability of each return [..., atoms] between the two atoms on either side of it."""
    top, shape = settings.atoms - 1, returns.shape
    probabilities, returns = probabilities.flatten(0, -2), returns.flatten(0, -2)
    position = ((returns - settings.value_min) * (top / (settings.value_max - settings.value_min))).clamp(
        0, top
    )
    # This keeps a NaN out of the indices, and needs no arithmetic on integers, which a tape lacks.
    below = torch.where(position < top - 1, position, top - 1).long()
    upper, zeros = probabilities * (position - below), torch.zeros_like(probabilities)
    parts = zeros.scatter_add(1, below, probabilities - upper), zeros.scatter_add(1, below, upper).roll(1, 1)
    return (parts[0] + parts[1]).view(shape)


def _of_action(log_probs: Tensor, action: Tensor) -> Tensor:
    return log_probs.gather(
        -2, action[..., None, None].expand(*action.shape, 1, log_probs.shape[-1])
    ).squeeze(-2)
