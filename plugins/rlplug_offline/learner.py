"""Updates on minibatches of recorded steps."""

from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug import Addon, GradientAlgorithm, GradientLearner, Report, Setup, UserError, acting
from rlplug_offline.held_out import checked_experience, split


class OfflineAlgorithm(GradientAlgorithm):
    """Its `learn` is given minibatches of transitions, as a buffer's samples are."""

    needs_rewards: ClassVar[bool] = True

    @classmethod
    def learner_class(cls) -> type[GradientLearner]:
        return OfflineLearner

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        for addon in setup.recipe.algorithm.inner:
            if addon.load().reward is not Addon.reward:
                raise UserError(f"{addon.name} rewards new steps, and there are none", "algorithm.addons")
        experience = checked_experience(setup, cls.needs_rewards)
        return 2 * setup.recipe.learners_per_node * sum(it.nbytes for it in experience.observations.values())

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        return (setup.recipe.run.steps or 0) // setup.recipe.learners


class OfflineLearner(GradientLearner):
    """A step is an update."""

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm)
        self._experience = experience = self.setup.experience()
        self._learned_steps, held_out = split(self.setup, experience)
        held_out = held_out[: 200 if self.setup.spaces.has_images else None]
        self._held_out = experience.steps(held_out).to(self.setup.team.device) if len(held_out) else None
        self._has_next = algorithm.needs_rewards or bool(algorithm.settings.addons)
        size = algorithm.settings.batch_size
        self._arrays = experience.columns(np.zeros(size, np.int64), self._has_next)
        tensors = {key: torch.from_numpy(it) for key, it in self._arrays.items()}
        self._batch = TensorDict(tensors | {"priority_weight": torch.ones(size)}, [size]).lock_()
        self._has_statistics = False

    def advance(self, now: int, steps: int) -> int:
        team, taken = self.setup.team, 0
        if not self._has_statistics:  # only now, since it may have been given others to start from
            self.fit_statistics(self._experience)
            self._has_statistics = True
        while taken < steps and team.all_agree(not team.is_stopping()):
            self.move_schedules(now + taken * (team.size if team.average else 1))
            drawn = self._learned_steps[torch.randint(len(self._learned_steps), self._batch.shape).numpy()]
            for key, column in self._experience.columns(drawn, self._has_next).items():
                self._arrays[key][...] = column
            taken, self.own_steps = taken + 1, self.own_steps + 1
            self.algorithm.learn(self._batch, self)
        self.steps = now + taken * team.size
        return taken

    def report(self) -> Report:
        if self._held_out is not None:
            self._log_fit(self._held_out)
        return super().report()

    def _log_fit(self, steps: TensorDictBase) -> None:
        policy, choices = self.algorithm.policy, len(self.setup.spaces.action_counts)
        with (
            acting(list(policy.modules()), is_trained=True),
            set_exploration_type(ExplorationType.DETERMINISTIC),
        ):
            own = policy(steps.exclude("action", "next"))["action"]
        errors = (own - steps["action"]).reshape(len(steps), -1).float()
        if choices:
            self.log("held_out_agreement", float((errors[:, :choices] == 0).all(1).float().mean()))
        if errors.shape[1] > choices:
            self.log("held_out_action_error", float(errors[:, choices:].square().mean().sqrt()))
