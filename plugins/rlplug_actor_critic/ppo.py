"""Proximal policy optimisation (Schulman et al., 2017) on TorchRL's `ClipPPOLoss`."""

from math import ceil
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss

from rlplug import GradientLearner, Schedule, Setup, horizon
from rlplug_actor_critic import PpoSettings
from rlplug_actor_critic.exploration import make_policy
from rlplug_actor_critic.heads import explained_variance, make_networks, with_bounds_loss
from rlplug_actor_critic.on_policy import OnPolicy, PolicyGate


class PpoLoss(ClipPPOLoss):
    """`ClipPPOLoss` on the heads alone, after one pass through the trunks, and with no test of a value."""

    traceable = True
    clip_value: float

    def __init__(self, trunks: nn.Module, actor: Any, critic: Any, setup: Setup) -> None:
        settings: PpoSettings = setup.settings
        super().__init__(
            actor,
            critic,
            entropy_coeff=settings.entropy_weight,
            critic_coeff=settings.value_weight,
            loss_critic_type="l2",
            normalize_advantage=settings.normalize_advantages,
            reduction=settings.reduction,
            log_explained_variance=False,
            functional=False,
        )
        del self.clip_value  # a tensor, on which the loss would branch
        self.clip_value = settings.value_clip
        falls = settings.clip_schedule == "linear"
        steps = horizon(setup, "algorithm.clip_schedule") if falls else 0
        self.clip = Schedule(settings.clip, 0 if falls else settings.clip, steps)
        self.trunks, self.bounds_weight = trunks, settings.bounds_weight
        self.gate = PolicyGate(settings.policy_starts)

    @property
    def _clip_bounds(self) -> tuple[Tensor, Tensor]:
        return (-self.clip.value).log1p(), self.clip.value.log1p()

    def _get_entropy(self, dist: Any, adv_shape: torch.Size) -> Tensor:
        return dist.entropy().unsqueeze(-1)

    def _log_weight(self, *args: Any, **kwargs: Any) -> Any:
        log_ratio, distribution, _, correction = super()._log_weight(*args, **kwargs)
        # Unlike -log ratio, this estimate of the divergence is never negative, and varies far less.
        return log_ratio, distribution, log_ratio.expm1() - log_ratio, correction

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self.trunks(batch.copy())
        results = super().forward(batch).exclude("ESS", "max_ratio", "mean_ratio")
        results = self.gate(with_bounds_loss(results, batch, self.actor_network, self.bounds_weight))
        return results.set("divergence", results["kl_approx"][None])


class Ppo(OnPolicy):
    traceable = changes_only_tensors = True
    keys = ("action_log_prob",)
    next_keys = ("state_value",)
    settings: PpoSettings

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunks, actor, critic = make_networks(setup)
        self.policy = make_policy(setup, trunks, actor, critic)
        self.loss = PpoLoss(trunks, actor, critic, setup)
        self._sequence_shape: list[int] = []
        if setup.memory_size:
            steps, longest = self.settings.segment_steps, self.settings.sequence_steps
            self._sequence_shape = [max(n for n in range(1, min(steps, longest) + 1) if steps % n == 0)]
        self._minibatches: dict[int, tuple[TensorDictBase, list[Tensor]]] = {}

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        minibatches = ceil(setup.segment_size / setup.settings.batch_size)
        return super().planned_updates(setup) * setup.settings.epochs * minibatches

    @classmethod
    def weight_uses(cls, setup: Setup) -> int:
        """A memory takes a minibatch's sequences a step at a time, in products too small to share out."""
        rows = min(super().weight_uses(setup), setup.segment_size)
        return ceil(rows / (setup.settings.sequence_steps if setup.memory_size else 1))

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        settings, team = self.settings, self.setup.team
        columns = self._columns(batch, learner)
        count = len(columns["action"])
        parts = min(ceil(batch.numel() / settings.batch_size), count)
        for _ in range(settings.epochs):
            for rows in torch.randperm(count, device=team.device).tensor_split(parts):
                divergence = learner.update(self._gather(columns, rows))["divergence"]
                if settings.max_kl:
                    if team.average:
                        team.average(divergence)
                    if divergence > settings.max_kl:
                        return

    def _columns(self, batch: TensorDictBase, learner: GradientLearner) -> dict[Any, Tensor]:
        """What the loss reads, with one row for each step or, with a memory, for each sequence."""
        values, advantage = batch["state_value"], self.segment_advantages(batch, self.settings.gae_lambda)
        read = batch if self.settings.addons else batch.exclude("next")
        columns = dict(read.items(True, True)) | {"advantage": advantage, "value_target": advantage + values}
        learner.log("value", float(values.mean()))
        if batch.numel() > 1:
            learner.log("explained_variance", explained_variance(values, advantage))
        return {key: it.view(-1, *self._sequence_shape, *it.shape[2:]) for key, it in columns.items()}

    def _gather(self, columns: dict[Any, Tensor], rows: Tensor) -> TensorDictBase:
        if len(rows) not in self._minibatches:
            tensors = {key: column[rows] for key, column in columns.items()}
            minibatch = TensorDict(tensors, [len(rows), *self._sequence_shape]).lock_()
            self._minibatches[len(rows)] = minibatch, list(tensors.values())
        minibatch, targets = self._minibatches[len(rows)]
        for column, target in zip(columns.values(), targets, strict=True):
            torch.index_select(column, 0, rows, out=target)
        return minibatch
