"""Values that change with the run's step count."""

import torch
from torch import Tensor, nn

from rlplug.recipe.setup import Setup
from rlplug.system.errors import UserError


class Schedule(nn.Module):
    """Moves `value` in a line from `start` to `end` over `steps`, and then stays.

    The value is a tensor, so a traced graph sees it change. The learner moves every schedule that it
    finds among an algorithm's modules. It is not saved or shared, as it follows from the step count.
    """

    value: Tensor

    def __init__(self, start: float, end: float, steps: int) -> None:
        super().__init__()
        self.start, self.end, self.steps = start, end, steps
        self.register_buffer("value", torch.tensor(float(start)), persistent=False)
        # A tensor, since a new number would count as a change. It is no buffer, and so stays on the host.
        self._current = torch.tensor(float(start), dtype=torch.float64, device="cpu")

    def at(self, steps: int) -> float:
        if steps >= self.steps:
            return self.end
        return self.start + (self.end - self.start) * steps / self.steps

    def move_to(self, steps: int) -> None:
        if (value := self.at(steps)) != self._current.item():
            self.value.fill_(value)
            self._current.fill_(value)


class InverseRootSchedule(Schedule):
    """`start` over the root of 1 + the step count / `steps`. It never ends, so a run can be extended."""

    def at(self, steps: int) -> float:
        return self.start / (1 + steps / self.steps) ** 0.5


def horizon(setup: Setup, key: str) -> int:
    """The steps that a whole-run schedule spans. `key` is the setting that asked for the schedule."""
    if setup.recipe.run.horizon is None:
        raise UserError("this schedule needs run.steps or run.horizon, to know where it ends", key)
    return setup.recipe.run.horizon
