"""Runs a policy on a batch of observations, one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug.gradient.graph import derive
from rlplug.recipe.tables import CompileMode
from rlplug.setup import private_randomness
from rlplug.spaces import Arrays


class Actor:
    """A policy bound to one set of input arrays, which the caller fills before each step.

    An output ("next", KEY) is recurrent state: `remember` makes it the input KEY of the following step.
    """

    def __init__(self, policy: Any, example: Arrays, mode: CompileMode, device: str = "cpu") -> None:
        self.policy, self.mode = policy, mode
        self.batch_size = len(next(iter(example.values())))
        self.arrays: Arrays = {key: value.copy() for key, value in example.items()}
        """The observations, and "is_init", which is true where an episode has just begun."""
        self.arrays["is_init"] = np.ones((self.batch_size, 1), dtype=bool)
        host = {key: torch.from_numpy(array) for key, array in self.arrays.items()}
        self.inputs = {key: tensor.to(device) for key, tensor in host.items()}
        self._uploads = [] if device == "cpu" else [(self.inputs[key], host[key]) for key in host]

        with private_randomness(), torch.no_grad():
            self.example = policy(TensorDict(self.inputs, [self.batch_size]))
            """The inputs and outputs of one step, which show their shapes."""
        self.memory_keys = list(self.example.get("next", {}).keys())
        self.inputs |= {key: torch.zeros_like(self.example["next", key]) for key in self.memory_keys}

    def bind(self, keys: Sequence[NestedKey], deterministic: bool) -> Callable[[], Sequence[Tensor]]:
        """A function that gives these outputs for the current inputs, followed by the next memory."""
        wanted = [*keys, *(("next", key) for key in self.memory_keys)]
        exploration = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM

        def act(inputs: list[Tensor]) -> list[Tensor]:
            data = TensorDict(dict(zip(self.inputs, inputs, strict=True)), [self.batch_size])
            with torch.no_grad(), set_exploration_type(exploration):
                data = self.policy(data)
            return [data[key] for key in wanted]

        inputs = list(self.inputs.values())
        step = partial(derive(act, inputs, self.mode, self.policy.buffers()), inputs)
        return partial(self._upload_then, step) if self._uploads else step

    def remember(self, outputs: Sequence[Tensor]) -> None:
        for key, memory in zip(reversed(self.memory_keys), reversed(outputs), strict=False):
            self.inputs[key].copy_(memory)

    def _upload_then(self, step: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        for on_device, on_host in self._uploads:
            on_device.copy_(on_host)
        return step()
