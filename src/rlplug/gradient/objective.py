"""What one optimiser is for."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug.kit.schedule import InverseRootSchedule, Schedule, horizon
from rlplug.recipe.setup import Setup


class Objective(nn.Module):
    """One optimiser: the parameters that it moves, and the losses whose sum it minimises.

    `losses` are keys of the loss module's result; by default, all that begin with "loss".
    `settings` is an `OptimizerSettings`; by default, the `[algorithm]` table.
    `loss` is a function of a batch to use in place of the whole loss module.
    """

    def __init__(
        self,
        setup: Setup,
        parameters: Iterable[Tensor],
        losses: Sequence[str] = (),
        settings: Any = None,
        loss: Callable[[TensorDictBase], TensorDictBase] | None = None,
    ) -> None:
        super().__init__()
        self.listed = list(dict.fromkeys(parameters))
        self.moved = [parameter for parameter in self.listed if parameter.requires_grad]
        """Those that have ever been trainable. One that is frozen for now is left as it is."""
        self.losses, self.loss = losses, loss
        self.settings = settings = settings or setup.settings
        if settings.lr_schedule == "linear":
            self.lr = Schedule(settings.lr, 0.0, horizon(setup, "algorithm.lr_schedule"))
        elif settings.lr_schedule == "inverse-root":
            self.lr = InverseRootSchedule(settings.lr, 0.0, settings.lr_steps)
        else:
            self.lr = Schedule(settings.lr, settings.lr, 0)
