"""Steps an objective with any `torch.optim.Optimizer`, as plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlplug.gradient.objective import Objective
from rlplug.system.errors import UserError
from rlplug.system.named import find_named

KEY = "algorithm.optimizer"


def make_torch_optimizer(objective: Objective) -> torch.optim.Optimizer:
    maker = find_named(objective.settings.optimizer, "torch.optim:Optimizer", KEY)
    optimizer = maker(list(objective.moved), lr=objective.settings.lr)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"gives a {type(optimizer).__name__}, which is no torch.optim.Optimizer", KEY)
    return optimizer


class TorchOptimizer:
    """Groups with learning rates of their own keep their ratios while the objective's rate moves."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.optimizer = objective, make_torch_optimizer(objective)
        self.shares = [group["lr"] / objective.settings.lr for group in self.optimizer.param_groups]
        self.lr = float(torch.tensor(objective.settings.lr))
        """The objective's rate, as the groups last had it."""
        self._shapes = {it: it.shape for it in objective.moved}

    def follow_rate(self) -> None:
        if (lr := float(self.objective.lr.value)) != self.lr:
            self.lr = lr
            for group, share in zip(self.optimizer.param_groups, self.shares, strict=False):
                group["lr"] = share * lr

    def step(self, closure: Callable[[], Tensor]) -> None:
        """Each `grad` is set. `closure` gives the loss, and from its second call on computes both anew."""
        self.follow_rate()
        self.optimizer.step(closure)  # type: ignore[arg-type]

    def follow_parameters(self, renewed: set[int]) -> None:
        """After they have been replaced or resized. A new one starts with a fresh state."""
        optimizer, fresh = self.optimizer, make_torch_optimizer(self.objective)
        for new, old in zip(fresh.param_groups, optimizer.param_groups, strict=False):
            new.update(old, params=new["params"])
        optimizer.param_groups[:] = fresh.param_groups
        for parameter in self.objective.moved:
            if id(parameter) not in renewed and self._shapes.get(parameter) == parameter.shape:
                fresh.state[parameter] = optimizer.state[parameter]
        optimizer.state, self._shapes = fresh.state, {it: it.shape for it in self.objective.moved}

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.optimizer.state_dict(), "lr": self.lr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["state"])
        self.lr = state["lr"]
