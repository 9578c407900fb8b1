"""Refuses an agent or a minibatch that could not fit in memory, before any of it is filled."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rlplug.recipe.model import Recipe
from rlplug.recipe.setup import Setup
from rlplug.system.errors import UserError
from rlplug.system.machine import usable_memory

FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.linspace}
COPIES_IN_TRAINING = 4  # a weight, its gradient and an optimiser's two averages


class WeightBudget(TorchFunctionMode):
    """Counts the tensors that any plugin makes inside it."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe
        self._left = usable_memory() // (COPIES_IN_TRAINING * recipe.learners_per_node)

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in FACTORIES and str(kwargs.get("device")) != "meta":
            outline = function(*args, **kwargs | {"device": "meta", "pin_memory": False})
            self._left -= outline.nbytes
            if self._left < 0:
                raise UserError(
                    f"makes too many weights to train in {usable_memory() / 1e9:,.0f} GB of memory",
                    self._likely_key(outline.shape),
                )
        return function(*args, **kwargs)

    def _likely_key(self, shape: torch.Size) -> str:
        """The largest setting that a side of the tensor is a multiple of."""
        tables = self._recipe.tables()
        sizes = [
            (size, table == "network", f"{table}.{key}")
            for table in ("algorithm", "network")
            for key, value in tables.get(table, {}).items()
            for size in np.array(value, object).flat
            if type(size) is int and size > 1 and any(side % size == 0 for side in shape)
        ]
        return max(sizes, default=(0, False, "network"))[2]


def require_room_for_update(setup: Setup, rows: int, weights: dict[str, Any]) -> None:
    """Each row needs its observations, and each unit's output and gradient."""
    units = sum(it.numel() for key, it in weights.items() if key.endswith("bias") and torch.is_tensor(it))
    inputs = sum(prod(field.shape) for field in setup.spaces.observations.values())
    if (size := rows * 8 * (units + inputs) * setup.recipe.learners_per_node) > usable_memory():
        raise UserError(
            f"a minibatch of {rows:,} needs at least {size / 1e9:,.0f} GB, more than this machine has",
            "algorithm.batch_size" if hasattr(setup.settings, "batch_size") else "algorithm",
        )
