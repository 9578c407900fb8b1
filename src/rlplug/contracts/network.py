"""What a network plugin implements."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from rlplug.contracts.spaces import Spaces


class Network(nn.Module, ABC):
    """Turns a batch of observations into a batch of feature vectors. Algorithms add their own heads."""

    size: int
    """The length of a feature vector."""
    traceable: ClassVar[bool] = False
    """True, in this very class, lets it be recorded. Otherwise it runs as plain PyTorch."""
    reads_parts: ClassVar[bool] = False
    """True gives `forward` each part of the observation by its own name, in place of the joined view."""
    also_reads_parts: ClassVar[bool] = False
    """True gives `forward` the arrays of `spaces.parts` beside the joined view."""

    def __init__(self, settings: Any, spaces: Spaces) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        """Takes a float32 batch of each of `spaces.observations`; images as [batch, channels, height, width].

        In memory their channels are last, which is what convolutions run fastest on.
        """


class Memory(nn.Module, ABC):
    """A recurrent layer. The host runs it over time, and clears its state when an episode begins."""

    size: int
    """The length of its output."""
    state_size: int
    """The length of its state, which begins as zeros."""
    traceable: ClassVar[bool] = False

    def __init__(self, settings: Any, inputs: int) -> None:
        super().__init__()
        self.size = self.state_size = settings.size

    @abstractmethod
    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: from [batch, inputs] and [batch, state_size] to the output and the next state."""


def needs_parts(implementation: Any) -> bool:
    """An implementation may also be a function that makes a network."""
    is_class = isinstance(implementation, type) and issubclass(implementation, Network)
    return is_class and (implementation.reads_parts or implementation.also_reads_parts)
