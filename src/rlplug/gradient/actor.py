"""Runs a policy on a batch of observations, one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug.contracts.collector import CollectorTask
from rlplug.contracts.environment import VectorEnv
from rlplug.contracts.spaces import Arrays, Spaces
from rlplug.gradient.recording.function import Part
from rlplug.gradient.transfers import host_copy
from rlplug.kit.modes import acting
from rlplug.system.randomness import private_randomness


def example_inputs(spaces: Spaces, count: int) -> Arrays:
    arrays = {key: np.ones((count, *it.shape), it.dtype) for key, it in spaces.fields.items()}
    for key, (_, leaf) in zip(spaces.paths, spaces.leaves, strict=True):
        if key in arrays and isinstance(leaf, Discrete | MultiDiscrete):  # an embedding takes no other value
            arrays[key][:] = leaf.start
    return arrays


def run_policy(part: Part, data: TensorDictBase, explores: bool, is_trained: bool = False) -> TensorDictBase:
    """The policy is the first root of `part`."""
    exploration = ExplorationType.RANDOM if explores else ExplorationType.DETERMINISTIC
    with acting(part.modules, is_trained), set_exploration_type(exploration):
        return part.roots[0](data)


class Actor:
    """A recorded policy that is bound to one set of inputs, which the caller fills before each step.

    An output ("next", KEY) is recurrent state: `remember` makes it the input KEY of the following step.
    """

    def __init__(self, part: Part, example: Arrays, device: str = "cpu", is_trained: bool = False) -> None:
        self.part, self.device, self._is_trained = part, device, is_trained
        self.batch_size = len(next(iter(example.values())))
        example = example | {"is_init": np.ones((self.batch_size, 1), dtype=bool)}
        self.host = {key: host_copy(torch.from_numpy(array), device) for key, array in example.items()}
        self.arrays: Arrays = {key: tensor.numpy() for key, tensor in self.host.items()}
        """In main memory: the observations, and "is_init", which is true where an episode has just begun."""
        self.inputs = {key: tensor.to(device) for key, tensor in self.host.items()}
        """The same on the policy's device, with the recurrent state."""
        with private_randomness():
            data = TensorDict(self.inputs, [self.batch_size])
            self.example = run_policy(part, data, not is_trained, is_trained)
            """The inputs and outputs of one step, which show their shapes."""
        self.memory_keys = list(self.example.get("next", {}).keys())
        self.inputs |= {key: torch.zeros_like(self.example["next", key]) for key in self.memory_keys}

    def bind_on_device(
        self, keys: Sequence[NestedKey], deterministic: bool
    ) -> Callable[[], Sequence[Tensor]]:
        """A function from the current `inputs` to these outputs and then the next memory.

        They last until its next call.
        """
        memory = [("next", key) for key in self.memory_keys]

        def act(inputs: list[Tensor]) -> list[Tensor]:
            data = TensorDict(dict(zip(self.inputs, inputs, strict=True)), [self.batch_size])
            data = run_policy(self.part, data, not deterministic, self._is_trained)
            # State that only exploration keeps is left as it is by a step that does not explore.
            return [*(data[key] for key in keys), *(data.get(key, data[key[1]]) for key in memory)]

        return partial(self.part.bind(act), list(self.inputs.values()))

    def bind(
        self, keys: Sequence[NestedKey], deterministic: bool, downloads: int = 0
    ) -> Callable[[], Sequence[Tensor]]:
        """The same from the current `arrays`. The first `downloads` of its results are in main memory."""
        step = self.bind_on_device(keys, deterministic)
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

    def remember(self, outputs: Sequence[Tensor], rows: Any = None) -> None:
        for key, memory in zip(reversed(self.memory_keys), reversed(outputs), strict=False):
            if rows is None:
                self.inputs[key].copy_(memory)
            else:
                self.inputs[key][rows] = memory[rows]


def collector_task(
    envs: Sequence[VectorEnv],
    policy: Part,
    segment_steps: int,
    keys: Sequence[str] = (),
    next_keys: Sequence[str] = (),
    device: str = "cpu",
    batch_device: str = "cpu",
) -> CollectorTask:
    def make_actor(count: int) -> Actor:
        return Actor(policy, example_inputs(envs[0].spaces, count), device)

    def act(data: TensorDictBase, explores: bool) -> TensorDictBase:
        return run_policy(policy, data.to(device), explores)

    stored, memory_keys = (
        list(dict.fromkeys(["action", *next_keys, *keys])),
        make_actor(envs[0].num_envs).memory_keys,
    )
    return CollectorTask(envs, segment_steps, act, make_actor, stored, next_keys, memory_keys, batch_device)
