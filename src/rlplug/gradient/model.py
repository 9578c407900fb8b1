"""Shows a learner's updates to Lightning as a module with torch optimisers."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlplug.system.errors import TrainingError

if TYPE_CHECKING:
    from rlplug.gradient.update import Update


class BuiltInOptimizer(torch.optim.Optimizer):
    """The parameters and the settings of a built-in rule, whose steps the update takes in one graph."""

    def __init__(self, parameters: list[Tensor], settings: Any) -> None:
        decays = settings.momentum, settings.square_decay
        super().__init__(parameters, {"lr": settings.lr, "betas": decays, "eps": settings.optimizer_eps})

    def step(self, closure: Any = None) -> Any:
        raise TrainingError('A callback cannot step a built-in rule. Name one such as "torch.optim:Adam".')


class UpdatedModel:
    """A `Model`. `on_change` tells the learner to look for what has been done to its modules."""

    def __init__(self, module: nn.Module, updates: "list[Update]", on_change: Callable[[], None]) -> None:
        self.module, self._updates, self._on_change = module, updates, on_change
        self.optimizers: list[torch.optim.Optimizer] = [
            it.torch_optimizer.optimizer
            if it.torch_optimizer
            else BuiltInOptimizer(it.objective.moved, it.objective.settings)
            for it in updates
        ]
        self._flat, team = updates[0].flat, updates[0].team
        self._has_fellows = team.size > 1 and team.average is None
        self._shown_rates = [it.param_groups[0]["lr"] for it in self.optimizers]

    def watch_steps(self, before_step: Callable[[torch.optim.Optimizer], None]) -> None:
        for index, update in enumerate(self._updates):
            update.before_step = partial(self._before_step, before_step, index)

    def show(self) -> None:
        self._flat.refresh()
        for index, update in enumerate(self._updates):
            self._show_optimizer(index)
            if update.last_gradient is not None:
                update.show_gradient(update.last_gradient.clone())

    def take_in_changes(self) -> None:
        for index in range(len(self._updates)):
            self._take_rate(index)
        self._flat.look()
        self._on_change()

    def hide(self) -> None:
        self.module.zero_grad()

    def _before_step(
        self, hook: Callable[[torch.optim.Optimizer], None], index: int, gradient: Tensor
    ) -> None:
        update = self._updates[index]
        before, views = gradient.clone() if self._has_fellows else None, update.show_gradient(gradient)
        self._show_optimizer(index)
        self._flat.mark()
        hook(self.optimizers[index])
        for parameter, view in zip(update.objective.moved, views, strict=True):
            if parameter.grad is not view:
                view.copy_(0 if parameter.grad is None else parameter.grad)  # type: ignore[arg-type]
            parameter.grad = None
        if before is not None and not before.allclose(gradient, 0, 0, equal_nan=True):
            self._refuse("gradients")
        self._take_rate(index)
        self._flat.publish_changes()

    def _show_optimizer(self, index: int) -> None:
        update, group = self._updates[index], self.optimizers[index].param_groups[0]
        if update.torch_optimizer:
            update.torch_optimizer.follow_rate()
        else:
            group.update(params=update.objective.moved, lr=float(update.objective.lr.value))
        self._shown_rates[index] = self.optimizers[index].param_groups[0]["lr"]

    def _take_rate(self, index: int) -> None:
        update, lr = self._updates[index], self.optimizers[index].param_groups[0]["lr"]
        if lr != self._shown_rates[index]:
            if self._has_fellows:
                self._refuse("a learning rate")
            self._shown_rates[index] = lr
            update.hold_rate(float(lr))

    @staticmethod
    def _refuse(what: str) -> None:
        raise TrainingError(
            f"A callback changes {what}, which would reach only the first of the asynchronous workers. "
            'Use runner.name = "sync".'
        )
