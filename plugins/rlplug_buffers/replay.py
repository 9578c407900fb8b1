"""When an off-policy algorithm learns from its buffer."""

from tensordict import TensorDictBase
from torch import Tensor

from rlplug import GradientAlgorithm, GradientLearner, Setup, UserError


class ReplayAlgorithm(GradientAlgorithm):
    """Stores each segment, and learns from the samples that are due. Its settings are `ReplaySettings`."""

    replays = "transitions"

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        buffer = setup.recipe.buffer
        if setup.memory_size and buffer and not getattr(buffer.load(), "replays_memory", False):
            raise UserError(
                f'{buffer.name} cannot replay the runs of steps that a memory learns from. Use "uniform".',
                "buffer.name",
            )
        return super().check_resources(setup)

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        return int(super().planned_updates(setup) * setup.segment_size / setup.settings.steps_per_update)

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        settings, buffer = self.settings, learner.buffer
        buffer.extend(batch)
        if learner.steps - learner.stored_since <= settings.learning_starts or not len(buffer):
            return
        if self.setup.memory_size and len(buffer) < settings.sequence_steps * len(batch):
            return
        period = settings.steps_per_update
        for _ in range(int(learner.own_steps // period - (learner.own_steps - batch.numel()) // period)):
            sample = buffer.sample(settings.batch_size)
            if (priorities := self.learn_from(sample, learner)) is not None:
                buffer.update_priority(sample["index"], priorities)

    def learn_from(self, sample: TensorDictBase, learner: GradientLearner) -> Tensor | None:
        """May return priorities. By default it is one update, whose loss may give them as "priority"."""
        return learner.update(sample).get("priority")
