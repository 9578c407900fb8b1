"""What a buffer plugin implements: `Buffer`, and any of the optional protocols after it."""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torch import Tensor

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


def samples_sequences(buffer_class: Any) -> bool | None:
    return buffer_class.samples_sequences if isinstance(buffer_class, SamplesSequences) else False
