"""The agent of a gradient algorithm."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlplug.contracts.agent import Agent
from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.gradient.actor import Actor, example_inputs, run_policy
from rlplug.gradient.recording.function import Options, Part
from rlplug.gradient.weights import load_resizing
from rlplug.kit.actions import JointActions
from rlplug.kit.modes import without_values
from rlplug.recipe.setup import Setup

ROWS_AT_ONCE, IMAGES_AT_ONCE = 5000, 128


class PolicyAgent(Agent):
    """Acts with a TensorDict policy, in evaluation mode."""

    def __init__(self, policy: Any, setup: Setup, options: Options) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic)
        self._device = setup.team.device
        self.policy, self._part = policy.eval(), Part("policy", [policy], options)
        self._actors: dict[Any, Actor] = {}
        self._steps: dict[Any, Callable[[], Sequence[Tensor]]] = {}
        self._latest: Actor | None = None
        critic = setup.recipe.critic or setup.recipe.network
        self._valuing_spaces = self.spaces.for_acting(critic.settings.reads if critic else None)
        self.acting_spaces = self.spaces if setup.spaces.before_transforms else setup.acting_spaces

    @cached_property
    def has_values(self) -> bool:  # type: ignore[override]
        return "state_value" in self._example_actor.example

    @property
    def has_memory(self) -> bool:
        return bool(self._example_actor.memory_keys)

    @property
    def valuing_spaces(self) -> Spaces:
        return self._valuing_spaces

    @cached_property
    def _example_actor(self) -> Actor:
        return Actor(self._part, example_inputs(self.spaces, 1), self._device, is_trained=True)

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        actor, outputs = self._run("action", observations, first, deterministic)
        actor.remember(outputs)
        return outputs[0].numpy(force=True).copy()

    def act_where(self, is_acting: Array, observations: Arrays, first: Array, deterministic: bool) -> Array:
        actor, outputs = self._run("action", observations, first, deterministic)
        actor.remember(outputs, is_acting)
        return outputs[0].numpy(force=True).copy()

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        _, (values, *_) = self._run("state_value", observations, first, True)
        return self._in_raw_rewards(values).numpy(force=True).copy()

    def act_rows(self, observations: Arrays, deterministic: bool) -> Array:
        with without_values():
            return self._plainly(lambda data: data["action"], observations, None, not deterministic)

    def probabilities_batch(self, observations: Arrays, first: Array) -> Array:
        def read(data: TensorDictBase) -> Tensor:
            if "probs" not in data and "logits" not in data:
                Agent.probabilities_batch(self, observations, first)
            return data["probs"] if "probs" in data else data["logits"].softmax(-1)

        with without_values():
            return self._plainly(read, observations, first)

    def action_values_batch(self, observations: Arrays, first: Array) -> Array:
        key = "state_action_value" if "action" in observations else "action_value"

        def read(data: TensorDictBase) -> Tensor:
            if key not in data:
                Agent.action_values_batch(self, observations, first)
            values = self._in_raw_rewards(data[key])
            if "action" in observations:
                return values
            values, mask = values.view_as(data[key]), data.get("action_mask", None)
            allowed = JointActions(self.spaces).to(self._device).mask(mask)
            return values if allowed is None else values.where(allowed, -torch.inf)

        return self._plainly(read, observations, first)

    def _plainly(
        self, read: Callable[[Any], Tensor], observations: Arrays, first: Array | None, explores: bool = False
    ) -> Array:
        """With no recording, which would take longer than a batch. Its layers' results fit in the caches."""
        data = TensorDict({key: torch.from_numpy(it) for key, it in observations.items()}).auto_batch_size_(1)
        data["is_init"] = (
            torch.ones(len(data), 1, dtype=torch.bool) if first is None else torch.tensor(first)[:, None]
        )
        if (latest := self._latest) is not None and latest.batch_size == len(data):
            data.update({key: latest.inputs[key] for key in latest.memory_keys})
        chunks = data.split(IMAGES_AT_ONCE if self.spaces.has_images else ROWS_AT_ONCE)
        results = [
            read(run_policy(self._part, it.to(self._device), explores, is_trained=True)) for it in chunks
        ]
        return torch.cat(results).numpy(force=True)

    def as_function(self) -> tuple[Callable[[dict[str, Any]], dict[str, Any]], dict[str, Any]]:
        actor = self._example_actor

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
        form = tuple((name, array.shape) for name, array in observations.items())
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
