"""Runs a policy on a batch of observations, one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug.gradient.modes import acting
from rlplug.gradient.transfers import host_copy
from rlplug.recording.function import Part
from rlplug.setup import private_randomness
from rlplug.spaces import Arrays


class Actor:
    """A policy bound to one set of input arrays, which the caller fills before each step.

    The policy is the first root of `part`. An output ("next", KEY) is recurrent state: `remember` makes it
    the input KEY of the following step.
    """

    def __init__(self, part: Part, example: Arrays, device: str = "cpu", is_trained: bool = False) -> None:
        self.part, self.device, self._is_trained = part, device, is_trained
        self.batch_size = len(next(iter(example.values())))
        example = example | {"is_init": np.ones((self.batch_size, 1), dtype=bool)}
        self.host = {key: host_copy(torch.from_numpy(array), device) for key, array in example.items()}
        self.arrays: Arrays = {key: tensor.numpy() for key, tensor in self.host.items()}
        """The observations, and "is_init", which is true where an episode has just begun."""
        self.inputs = {key: tensor.to(device) for key, tensor in self.host.items()}

        with private_randomness(), acting(part.modules, is_trained):
            self.example = part.roots[0](TensorDict(self.inputs, [self.batch_size]))
            """The inputs and outputs of one step, which show their shapes."""
        self.memory_keys = list(self.example.get("next", {}).keys())
        self.inputs |= {key: torch.zeros_like(self.example["next", key]) for key in self.memory_keys}

    def bind(
        self, keys: Sequence[NestedKey], deterministic: bool, downloads: int = 0
    ) -> Callable[[], Sequence[Tensor]]:
        """A function that gives these outputs for the current inputs, followed by the next memory.

        The first `downloads` of them are in main memory. They last until the next call.
        """
        wanted = [*keys, *(("next", key) for key in self.memory_keys)]
        exploration = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM

        def act(inputs: list[Tensor]) -> list[Tensor]:
            data = TensorDict(dict(zip(self.inputs, inputs, strict=True)), [self.batch_size])
            with acting(self.part.modules, self._is_trained), set_exploration_type(exploration):
                data = self.part.roots[0](data)
            return [data[key] for key in wanted]

        inputs = list(self.inputs.values())
        step = partial(self.part.bind(act), inputs)
        if self.device == "cpu":
            return step
        arrivals = [host_copy(self.example[key], self.device) for key in keys[:downloads]]

        def round_trip() -> Sequence[Tensor]:
            for key, on_host in self.host.items():
                self.inputs[key].copy_(on_host, non_blocking=True)
            outputs = step()
            for on_host, output in zip(arrivals, outputs, strict=False):
                on_host.copy_(output, non_blocking=True)
            torch.get_device_module(self.device).synchronize()
            return [*arrivals, *outputs[downloads:]]

        return round_trip

    def remember(self, outputs: Sequence[Tensor]) -> None:
        for key, memory in zip(reversed(self.memory_keys), reversed(outputs), strict=False):
            self.inputs[key].copy_(memory)
