"""Runs a policy on a batch of observations, one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug.gradient.cuda import Replay, can_replay, host_copy
from rlplug.gradient.graph import derive
from rlplug.recipe.tables import CompileMode
from rlplug.setup import private_randomness
from rlplug.spaces import Arrays


class Actor:
    """A policy bound to one set of input arrays, which the caller fills before each step.

    An output ("next", KEY) is recurrent state: `remember` makes it the input KEY of the following step.
    """

    def __init__(self, policy: Any, example: Arrays, mode: CompileMode, device: str = "cpu") -> None:
        self.policy, self.mode, self.device = policy, mode, device
        self.batch_size = len(next(iter(example.values())))
        example = example | {"is_init": np.ones((self.batch_size, 1), dtype=bool)}
        self.host = {key: host_copy(torch.from_numpy(array), device) for key, array in example.items()}
        self.arrays: Arrays = {key: tensor.numpy() for key, tensor in self.host.items()}
        """The observations, and "is_init", which is true where an episode has just begun."""
        self.inputs = {key: tensor.to(device) for key, tensor in self.host.items()}

        with private_randomness(), torch.no_grad():
            self.example = policy(TensorDict(self.inputs, [self.batch_size]))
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
            with torch.no_grad(), set_exploration_type(exploration):
                data = self.policy(data)
            return [data[key] for key in wanted]

        inputs = list(self.inputs.values())
        step = partial(derive(act, inputs, self.mode, self.policy.buffers()), inputs)
        if self.device == "cpu":
            return step
        arrivals = [host_copy(self.example[key], self.device) for key in keys[:downloads]]

        def round_trip() -> Sequence[Tensor]:
            for key, on_host in self.host.items():
                self.inputs[key].copy_(on_host, non_blocking=True)
            outputs = step()
            for on_host, output in zip(arrivals, outputs, strict=False):
                on_host.copy_(output, non_blocking=True)
            return [*arrivals, *outputs[downloads:]]

        launch = Replay(round_trip) if can_replay(self.device, self.mode) else round_trip

        def launch_and_wait() -> Sequence[Tensor]:
            outputs = launch()
            torch.get_device_module(self.device).synchronize()
            return outputs

        return launch_and_wait

    def remember(self, outputs: Sequence[Tensor]) -> None:
        for key, memory in zip(reversed(self.memory_keys), reversed(outputs), strict=False):
            self.inputs[key].copy_(memory)
