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

    def __init__(self, settings: Any, spaces: Spaces) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        """Takes a float32 batch of each of `spaces.observations`; images as [batch, channels, height, width].

        In memory their channels are last, which is what convolutions run fastest on.
        """


def reads_parts(implementation: Any) -> bool:
    """An implementation may also be a function that makes a network."""
    return (
        isinstance(implementation, type)
        and issubclass(implementation, Network)
        and implementation.reads_parts
    )
