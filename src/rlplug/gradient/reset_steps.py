"""Keeps the steps that a simulator spends on restarting out of what is learned."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor


class ResetSteps:
    """Each lies between two episodes. Its place gets a copy of a real step, as an episode that is cut there.

    The copy is drawn without regard to its outcome, so it biases no estimate.
    A memory begins each episode empty, and so only first steps can be copied for it.
    """

    def __init__(self, has_memory: bool) -> None:
        self._has_memory = has_memory
        self._first: dict[Any, Tensor] = {}
        """An earlier first step, for a segment that has none."""

    def replace(self, segment: TensorDictBase) -> None:
        tensors = dict(segment.items(True, True))
        is_reset = tensors["next", "reward"][..., 0].isnan()
        is_usable = ~is_reset & tensors["is_init"][..., 0] if self._has_memory else ~is_reset
        places, sources = is_reset.nonzero(as_tuple=True), is_usable.nonzero()
        if self._has_memory and len(sources):
            self._first = {key: it[*sources[-1]].clone() for key, it in tensors.items()}
        if not len(places[0]):
            return
        drawn = sources[torch.randint(len(sources), places[0].shape)].unbind(1) if len(sources) else None
        for key, tensor in tensors.items():
            tensor[places] = self._first[key].to(tensor.device) if drawn is None else tensor[drawn]
        tensors["is_init"][places] = tensors["next", "done"][places] = True
        tensors["next", "truncated"][places] = ~tensors["next", "terminated"][places]

    def state_dict(self) -> dict[Any, Tensor]:
        return self._first

    def load_state_dict(self, state: dict[Any, Tensor]) -> None:
        self._first = state
