"""Replay buffers for any off-policy algorithm."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rlplug import BufferPlugin, Fraction, GradientSettings, Named, Settings, Task, hookimpl

RLPLUG_API = 1

Window = Annotated[int, Field(ge=1, le=1000)]


class ReplaySettings(GradientSettings):
    """For the `[algorithm]` table of a `ReplayAlgorithm`."""

    uses_data = "first"

    batch_size: PositiveInt = 64
    """Transitions in one update from the buffer."""
    steps_per_update: Annotated[float, Field(ge=1e-4)] = 4
    """Steps that a worker or rank collects for each update from the buffer."""
    learning_starts: NonNegativeInt = 1000
    """Steps before the first update from the buffer."""
    n_step: Window = 1
    """Rewards in a target before it bootstraps."""
    sequence_steps: Window = 16
    """With a memory: consecutive steps that are replayed together, from the state that it had then."""
    longest_hold: Annotated[int, Field(ge=1, le=10_000)] = 1
    """A random action is held for n steps with a chance of about 1 / n^2, up to this many."""

    @classmethod
    def for_many_environments(cls, task: Task) -> dict[str, Any]:
        """Among suited defaults: a step of all environments at a time, and a few updates after it."""
        count, period = task.num_envs, max(task.num_envs // 32, 8)
        if not task.is_wide:
            return {}
        own = {"segment_steps": 1, "steps_per_update": period, "batch_size": 256, "lr_steps": 5000 * period}
        own["learning_starts"] = max(10 * count, 5000)
        defaults = {f"algorithm.{key}": value for key, value in own.items()}
        return defaults | ({} if task.spaces.has_images else {"buffer.capacity": max(250 * count, 300_000)})

    def may_change(self, key: str) -> bool:
        return key != "longest_hold" and super().may_change(key)


class BufferSettings(Settings):
    capacity: Annotated[int, Field(gt=0, lt=2**31 - 1)] = 100_000
    """Transitions that each worker or rank keeps."""
    saved: bool = True
    """Keep the buffer in the latest checkpoint. Without it, a resumed run fills a new one."""


class TorchRLSettings(BufferSettings):
    storage: Named = "LazyTensorStorage"
    """A storage in `torchrl.data`, a "my_module:MyStorage", or a table with such a `name` and arguments."""
    sampler: Named = "RandomSampler"
    """A sampler, in the same form."""
    transforms: list[Named] = Field(default_factory=list)
    """Transforms in `torchrl.envs`, in the same form, which are applied to each sample."""

    def may_change(self, key: str) -> bool:
        return key == "saved"

    def named_code(self) -> list[str]:
        """TorchRL's own count too, since some write files where their arguments say."""
        return [str(it) for it in (self.storage, self.sampler, *self.transforms)]


class UniformSettings(BufferSettings):
    storage: Literal["memory", "disk", "device"] = "memory"
    """Where observations are kept: in memory, in a memory-mapped file, or on the training device."""
    folder: str = "."
    """Where "disk" puts its file, which is nameless and vanishes with the run."""

    def may_change(self, key: str) -> bool:
        return key in ("storage", "folder", "saved")


class PrioritizedSettings(UniformSettings):
    variant: Literal["proportional", "rank"] = "proportional"
    """A priority is the size of the last error, or one over its rank."""
    alpha: NonNegativeFloat = 0.6
    """Exponent of the priorities; 0 samples uniformly."""
    beta: Fraction = 0.4
    """Exponent of the importance weights at the start."""
    beta_end: Fraction = 1.0
    """That exponent at `run.horizon` or, in a run with none, after ten times `capacity` steps."""
    epsilon: PositiveFloat = 1e-6
    """Added to each error, so that no transition is left out for good."""


class HindsightSettings(UniformSettings):
    goals: PositiveInt = 4
    """Replays with a goal that was achieved, for each with the real goal."""
    strategy: Literal["future", "final", "episode"] = "future"
    """When in its episode that goal was achieved: after the step, at the end, or at any time."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Targets span one step, rewards are not normalised, and the discount is 0.95."""
        own = {"n_step": 1, "normalize_rewards": False, "gamma": 0.95}
        return {f"algorithm.{key}": value for key, value in own.items()}

    def may_change(self, key: str) -> bool:
        return key in ("goals", "strategy") or super().may_change(key)


@hookimpl
def rlplug_buffers() -> Iterator[BufferPlugin]:
    yield BufferPlugin(
        name="uniform",
        summary="Replays recent transitions with equal probability",
        settings=UniformSettings,
        implementation="rlplug_buffers.uniform:UniformBuffer",
    )
    yield BufferPlugin(
        name="prioritized",
        summary="Replays transitions with large errors more often (Schaul et al., 2016)",
        settings=PrioritizedSettings,
        implementation="rlplug_buffers.prioritized:PrioritizedBuffer",
        libraries=("numba",),
    )
    yield BufferPlugin(
        name="sequence",
        summary="Replays runs of consecutive steps, with what the policy said at each",
        settings=UniformSettings,
        implementation="rlplug_buffers.sequence:SequenceBuffer",
    )
    yield BufferPlugin(
        name="hindsight",
        summary="Replays steps as if what was achieved had been the goal (Andrychowicz et al., 2017)",
        settings=HindsightSettings,
        implementation="rlplug_buffers.hindsight:HindsightBuffer",
    )
    yield BufferPlugin(
        name="torchrl",
        summary="TorchRL's own replay buffer, with its storages, samplers and transforms",
        settings=TorchRLSettings,
        implementation="rlplug_buffers.stock:TorchRLBuffer",
    )
