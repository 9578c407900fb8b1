"""REINFORCE (Williams, 1992) on TorchRL's `ReinforceLoss`."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.objectives import ReinforceLoss

from rlplug import GradientLearner, Setup
from rlplug_actor_critic import ReinforceSettings
from rlplug_actor_critic.exploration import make_policy
from rlplug_actor_critic.heads import make_networks, with_bounds_loss
from rlplug_actor_critic.on_policy import OnPolicy, PolicyGate


class MonteCarloLoss(ReinforceLoss):
    """`ReinforceLoss` on the heads alone, over the steps where "counts" is true."""

    traceable = True

    def __init__(self, trunks: nn.Module, actor: Any, critic: Any, settings: ReinforceSettings) -> None:
        super().__init__(actor, critic, loss_critic_type="l2", reduction="none", functional=False)
        self.trunks, self.settings, self.gate = trunks, settings, PolicyGate(settings.policy_starts)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self.trunks(batch.copy())
        losses = super().forward(batch)
        shares = batch["counts"] / batch["counts"].sum()
        results = TensorDict(
            loss_objective=(losses["loss_actor"] * shares).sum(),
            loss_critic=self.settings.value_weight * (losses["loss_value"] * shares).sum(),
            entropy=(self.actor_network.get_dist(batch).entropy() * shares).sum(),
        )
        return self.gate(with_bounds_loss(results, batch, self.actor_network, self.settings.bounds_weight))


class Reinforce(OnPolicy):
    """Plays a round of whole episodes with fixed weights, makes one update, and starts all anew.

    An episode belongs to it if it begins in the first segment. Going by its end would favour short ones.
    """

    traceable = changes_only_tensors = True
    next_keys = ("state_value",)
    settings: ReinforceSettings

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunks, actor, critic = make_networks(setup)
        self.policy = make_policy(setup, trunks, actor, critic)
        self.loss = MonteCarloLoss(trunks, actor, critic, self.settings)
        self._round: list[TensorDictBase] = []

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        return 0  # too few to repay compiling a graph for each length of round

    def get_extra_state(self) -> Any:
        return [segment.to_dict() for segment in self._round]

    def set_extra_state(self, state: Any) -> None:
        self._round = [TensorDict(it, it["is_init"].shape[:2]).to(self.setup.team.device) for it in state]

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        settings, team = self.settings, self.setup.team
        unread = () if settings.addons else self.setup.spaces.fields
        segment = batch.exclude(*(("next", key) for key in unread)).clone()
        ends = segment["next", "done"][..., 0]
        if self._round:
            before = self._round[-1]
            before["next", "done"][:, -1] |= segment["is_init"][:, 0]  # cut by a restart
            is_open = before["counts"][:, -1:] & ~before["next", "done"][:, -1]
            segment["counts"] = is_open & (ends.cumsum(1) == ends)
        else:
            segment["counts"] = torch.ones_like(ends)
        self._round.append(segment)
        waiting = (segment["counts"] & ~ends)[:, -1].float().mean()
        if team.average:
            team.average(waiting)
        if not waiting or len(self._round) * settings.segment_steps >= settings.longest_episode:
            learner.update(self._whole_round())
            learner.restart_episodes()
            self._round = []

    def _whole_round(self) -> TensorDictBase:
        """One row for each environment's segment, padded to a power of two so that few graphs are needed."""
        steps: Any = torch.cat(self._round, 1)
        values, advantage = steps["state_value"], self.segment_advantages(steps, 1.0)
        steps = steps if self.settings.addons else steps.exclude("next")
        steps["value_target"] = advantage + values
        steps["advantage"] = advantage if self.settings.baseline else steps["value_target"]
        rows = steps.reshape(-1, self.settings.segment_steps)
        used = rows["counts"].any(1).nonzero()[:, 0]
        padded = rows[used[torch.arange(1 << (len(used) - 1).bit_length()) % len(used)]]
        padded["counts"][len(used) :] = False
        return padded
