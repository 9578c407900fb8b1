"""What a buffer plugin implements: `Buffer`, and any of the optional protocols after it."""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from rlplug.contracts.spaces import Spaces
from rlplug.system.errors import UserError

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torch import Tensor

    from rlplug.contracts.environment import VectorEnv
    from rlplug.recipe.setup import Setup


class Buffer(Protocol):
    """Every TorchRL `ReplayBuffer` has these. It is built from its settings and a `Setup`."""

    def __len__(self) -> int: ...

    def extend(self, segment: "TensorDictBase", /) -> Any: ...

    def sample(self, batch_size: int, /) -> "TensorDictBase": ...

    def update_priority(self, index: "Tensor", priority: "Tensor", /) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@runtime_checkable
class ChecksResources(Protocol):
    @classmethod
    def check_resources(cls, settings: Any, setup: "Setup") -> int | None:
        """Raises `UserError` if it cannot work in this run. May give the bytes that it needs."""


@runtime_checkable
class CountsSteps(Protocol):
    def begin_at(self, steps: int) -> None:
        """Tells it the run's step count when it was last empty."""


@runtime_checkable
class SamplesSequences(Protocol):
    samples_sequences: ClassVar[bool | None]
    """True if a sample is [sequences, time], and None if it is whichever the algorithm replays."""


@runtime_checkable
class MayBeLeftOut(Protocol):
    """For a buffer's settings."""

    saved: bool
    """False keeps the buffer out of checkpoints."""


@runtime_checkable
class RelabelsGoals(Protocol):
    """A buffer whose samples may have what was achieved as their desired goal."""

    def use_environment(self, env: "VectorEnv") -> None:
        """Gives it the learner's own, to `call` for rewards."""


def goal_spans(spaces: Spaces) -> tuple[slice, slice]:
    """The columns of the achieved and the desired goal, in Gymnasium-Robotics' interface."""
    achieved, desired = (spaces.spans.get((key,)) for key in ("achieved_goal", "desired_goal"))
    if achieved is None or desired is None or achieved.stop - achieved.start != desired.stop - desired.start:
        raise UserError(
            'needs a Dict observation with an "achieved_goal" and a "desired_goal" that are alike, and no '
            f"images or Dicts, not {spaces.observation_space}",
            "buffer.name",
        )
    return achieved, desired


def samples_sequences(buffer_class: Any) -> bool | None:
    return buffer_class.samples_sequences if isinstance(buffer_class, SamplesSequences) else False
