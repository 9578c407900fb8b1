"""One on-policy update for each segment, and then a random number from the buffer."""

import numpy as np
from tensordict import TensorDictBase

from rlplug import GradientAlgorithm, GradientLearner, Setup
from rlplug.kit import Follower
from rlplug_acer import AcerSettings
from rlplug_acer.continuous import DuelingCritic, GaussianActor
from rlplug_acer.discrete import DiscreteActor, DiscreteCritic
from rlplug_acer.loss import AcerLoss, AcerPolicy


class Acer(GradientAlgorithm):
    traceable = changes_only_tensors = True
    replays = "sequences"
    keys = ("statistics",)
    settings: AcerSettings

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.spaces.action_kind == "continuous":
            self.policy = AcerPolicy(setup, GaussianActor, DuelingCritic)
        else:
            self.policy = AcerPolicy(setup, DiscreteActor, DiscreteCritic)
        self.loss = AcerLoss(self.policy, self.settings)
        self._average = Follower(self.loss, "actor_network")

    @classmethod
    def weight_uses(cls, setup: Setup) -> int:
        return int(setup.settings.sequences or 1)

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        return int(super().planned_updates(setup) * (1 + setup.settings.replay_ratio))

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        settings, team = self.settings, self.setup.team
        self._update(batch, learner)
        if not settings.replay_ratio:
            return
        learner.buffer.extend(batch)
        if learner.steps - learner.stored_since > settings.learning_starts:
            # Ranks in lockstep must draw the same number.
            entropy = [self.setup.recipe.run.seed, learner.own_steps, 0 if team.average else team.index]
            for _ in range(np.random.default_rng(entropy).poisson(settings.replay_ratio)):
                self._update(learner.buffer.sample(settings.sequences or len(batch)), learner)

    def _update(self, sequences: TensorDictBase, learner: GradientLearner) -> None:
        learner.update(sequences)
        self._average.step(1 - self.settings.average_decay)
