"""The agent of a gradient algorithm."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlplug.contracts.agent import Agent
from rlplug.contracts.spaces import Array, Arrays
from rlplug.gradient.actor import Actor, example_inputs, run_policy
from rlplug.gradient.recording.function import Options, Part
from rlplug.gradient.weights import load_resizing
from rlplug.recipe.setup import Setup


class PolicyAgent(Agent):
    """Acts with a TensorDict policy, in evaluation mode."""

    def __init__(self, policy: Any, setup: Setup, options: Options) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic)
        self._device = setup.team.device
        self.policy, self._part = policy.eval(), Part("policy", [policy], options)
        self._actors: dict[Any, Actor] = {}
        self._steps: dict[Any, Callable[[], Sequence[Tensor]]] = {}
        self._latest: Actor | None = None

    @cached_property
    def has_values(self) -> bool:  # type: ignore[override]
        return "state_value" in self._example_actor().example

    def _example_actor(self) -> Actor:
        return Actor(self._part, example_inputs(self.spaces, 1), self._device, is_trained=True)

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        actor, outputs = self._run("action", observations, first, deterministic)
        actor.remember(outputs)
        return outputs[0].numpy(force=True).copy()

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        _, (values, *_) = self._run("state_value", observations, first, True)
        return self._in_raw_rewards(values).numpy(force=True).copy()

    def as_function(self) -> tuple[Callable[[dict[str, Any]], dict[str, Any]], dict[str, Any]]:
        actor = self._example_actor()

        def function(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            data = TensorDict(inputs, next(iter(inputs.values())).shape[:1])
            data["is_init"] = torch.zeros(*data.shape, 1, dtype=torch.bool)  # zeros as memory do the same
            data = run_policy(self._part, data, explores=False, is_trained=True)
            value = data.get("state_value", torch.full_like(data["is_init"], torch.nan, dtype=torch.float32))
            outputs = {"action": data["action"], "value": self._in_raw_rewards(value)}
            return outputs | {key: data["next", key] for key in actor.memory_keys}

        return function, {key: actor.inputs[key] for key in actor.memory_keys}

    def _in_raw_rewards(self, values: Tensor) -> Tensor:
        rewards = getattr(self.policy, "reward_scale", None)
        return (values if rewards is None else values * rewards.scale).flatten()

    def _run(
        self, key: str, observations: Arrays, first: Array, greedy: bool
    ) -> tuple[Actor, Sequence[Tensor]]:
        form = len(first), *observations
        if form not in self._actors:
            self._actors[form] = Actor(self._part, observations, self._device, is_trained=True)
        actor, latest = self._actors[form], self._latest
        if latest is not actor and latest is not None and latest.batch_size == actor.batch_size:
            # A mask that comes or goes in mid-episode changes the actor, and must not lose the memory.
            actor.remember([latest.inputs[name] for name in latest.memory_keys])
        self._latest = actor
        if (form, key, greedy) not in self._steps:
            self._steps[form, key, greedy] = actor.bind([key], greedy)
        for name, array in observations.items():
            actor.arrays[name][...] = array
        actor.arrays["is_init"][:, 0] = first
        return actor, self._steps[form, key, greedy]()

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_resizing(self.policy, state)
        self.policy.eval()  # loading may have added layers
        self._part.look()
