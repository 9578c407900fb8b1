"""Deep Q-learning (Mnih et al., 2015). Each later improvement is one setting."""

from dataclasses import replace
from functools import cached_property

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from rlplug import GradientLearner, Setup, Trunk, UserError
from rlplug.kit import JointActions
from rlplug_buffers import UniformSettings
from rlplug_buffers.replay import ReplayAlgorithm
from rlplug_buffers.storage import TransitionStorage
from rlplug_dqn import DqnSettings
from rlplug_dqn.exploration import Explorer
from rlplug_dqn.heads import QHead
from rlplug_dqn.losses import DistributionalQLoss, QLoss
from rlplug_dqn.pop_art import PopArt
from rlplug_dqn.probe import Probe


class Dqn(ReplayAlgorithm):
    traceable = changes_only_tensors = True
    settings: DqnSettings
    target_copies: torch.Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, trunk = self.settings, Trunk(setup)
        _refuse_what_cannot_work(setup)
        joint = JointActions(setup.spaces)
        network = TensorDictSequential(trunk, QHead(trunk.size, joint, settings))
        self.pop_art = PopArt(settings.pop_art_rate) if settings.pop_art_rate else None
        self.explorer = Explorer(settings, setup.team.index, joint, self.pop_art)
        self.policy = TensorDictSequential(network, self.explorer)
        self.loss = (DistributionalQLoss if settings.atoms > 1 else QLoss)(network, settings, self.pop_art)
        self.probe = Probe(setup.spaces)
        # A saved buffer, so that workers who share a target network also share this count.
        self.register_buffer("target_copies", torch.zeros((), dtype=torch.int64, device="cpu"))
        self._probes = 0

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        if not setup.settings.replay:
            setup = replace(setup, recipe=replace(setup.recipe, buffer=None))
        return super().check_resources(setup)

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        settings, updates = setup.settings, super().planned_updates(setup)
        return updates if settings.replay else int(updates * settings.steps_per_update / setup.segment_size)

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        settings = self.settings
        if settings.reward_clip:
            batch["next", "reward"].clamp_(-settings.reward_clip, settings.reward_clip)
        if settings.replay:
            super().learn(batch, learner)
        else:
            slots = self._segment.append(batch)
            slots = slots.reshape(-1, len(batch)).T if self.setup.memory_size else slots
            self.learn_from(self._segment.get(slots), learner)
        clock = learner.steps
        if learner.server_updates is not None:  # the steps that the servers' updates stand for
            clock = int(
                learner.server_updates * (settings.steps_per_update if settings.replay else batch.numel())
            )
        copies = clock // settings.target_period if settings.target_period else 0
        # A worker's count of steps may lag another's. The servers' clock goes back only at a changed resume.
        made = self.target_copies.item()
        if copies > made or (copies < made and learner.server_updates is not None):
            self.target_copies.fill_(copies)
            self.loss.copy_to_target()
        self._log(batch, learner)

    @cached_property
    def _segment(self) -> TransitionStorage:
        """Holds just the newest segment, whose n-step windows then end with it, as in the forward view."""
        return TransitionStorage(UniformSettings(capacity=self.setup.segment_size), self.setup)

    def learn_from(self, sample: TensorDictBase, learner: GradientLearner) -> torch.Tensor:
        results = learner.update(sample)
        if self.pop_art is not None:
            networks = [self.loss.value_network_params]
            networks += [self.loss.target_value_network_params] if self.settings.target_period else []
            streams = ["value"] * self.settings.dueling + ["advantage"]
            last = str(2 * len(self.settings.stream_hidden))
            layers = [[network["module", "1", stream, last] for stream in streams] for network in networks]
            self.pop_art.adapt(results["target"], layers, self.setup.team)
        return results["priority"]

    def _log(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        learner.log(
            "temperature" if self.explorer.is_boltzmann else "epsilon", self.explorer.level.at(learner.steps)
        )
        if not self.probe.is_full:
            self.probe.gather(batch)
        elif learner.steps // self.settings.probe_period > self._probes:
            self._probes = learner.steps // self.settings.probe_period
            learner.log("probe_q", self.probe.mean_value(self.policy))


def _refuse_what_cannot_work(setup: Setup) -> None:
    recipe = setup.recipe
    if setup.settings.replay and recipe.buffer is None:
        raise UserError(
            'this algorithm has no buffer. Use "dqn" with runner.name = "hogwild".', "algorithm.replay"
        )
    if setup.settings.pop_art_rate and recipe.runner.load().asynchronous:
        raise UserError(
            "rescales weights in place, which asynchronous workers would undo", "algorithm.pop_art_rate"
        )
