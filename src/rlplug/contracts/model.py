"""What Lightning and its callbacks see of a learner."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


class Model(Protocol):
    module: "nn.Module"
    """Has every parameter that is trained. The LightningModule holds it as `algorithm`."""
    optimizers: "list[Optimizer]"

    def watch_steps(self, before_step: "Callable[[Optimizer], None]") -> None:
        """From now on this is called before each optimiser's step, while each parameter has its `grad`."""

    def show(self) -> None:
        """Brings the weights, the last gradients and the learning rates up to date for callbacks."""

    def take_in_changes(self) -> None:
        """Goes on from whatever callbacks have done to the weights and the learning rates."""

    def hide(self) -> None:
        """Takes the gradients away again."""
