"""An agent that takes raw observations, and applies its run's transforms itself."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from rlplug.contracts.agent import Agent
from rlplug.contracts.spaces import Array, Arrays
from rlplug.gradient.transforms.environment import as_tensors
from rlplug.gradient.transforms.pipeline import Pipeline
from rlplug.gradient.transforms.survey import learned_keys, tried_pipeline

STATE_KEY = "rlplug:transforms"
"""What the transforms have learned, in an agent's state."""


class TransformedAgent(Agent):
    """Each call to act in an episode counts as the step after the last one."""

    def __init__(self, inner: Agent, named: Sequence[Any]) -> None:
        super().__init__(inner.spaces.raw, inner.deterministic)
        self.inner, self._named = inner, named
        self._pipelines: dict[int, Pipeline] = {}
        state = tried_pipeline(self.spaces, named, 1).transform.state_dict()
        self._learned = {key: state[key] for key in learned_keys(self.spaces, named)}

    @property
    def has_values(self) -> bool:
        return self.inner.has_values

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        pipeline = self._pipeline(len(first))
        actions = self.inner.act_batch(self._observe(pipeline, observations, first), first, deterministic)
        return pipeline.action(self.inner.spaces, torch.from_numpy(actions)).numpy(force=True)

    @cached_property
    def has_memory(self) -> bool:  # type: ignore[override]
        return self.inner.has_memory or any(
            it.startswith("buffer:") for it in self._episode_state(self._fresh(3))
        )

    def value_batch(self, observations: Arrays, first: Array) -> Array:
        return self.inner.value_batch(self._glance(observations, first), first)

    def probabilities_batch(self, observations: Arrays, first: Array) -> Array:
        self._require_own_actions()
        return self.inner.probabilities_batch(self._glance(observations, first), first)

    def action_values_batch(self, observations: Arrays, first: Array) -> Array:
        self._require_own_actions()
        action = {key: it for key, it in observations.items() if key == "action"}
        return self.inner.action_values_batch(self._glance(observations, first) | action, first)

    def _require_own_actions(self) -> None:
        if self.inner.spaces.action_space != self.spaces.action_space:
            raise ValueError(
                "Its transforms change the actions, so its policy has others than the environment."
            )

    def _glance(self, observations: Arrays, first: Array) -> Arrays:
        """Leaves the episode as it is."""
        pipeline = self._pipeline(len(first))
        latest, state = pipeline.latest.clone(), deepcopy(pipeline.transform.state_dict())
        seen = self._observe(pipeline, observations, first)
        pipeline.latest = latest
        pipeline.transform.load_state_dict(state)
        return seen

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {STATE_KEY: self._learned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learned, self._pipelines = deepcopy((state := state.copy()).pop(STATE_KEY)), {}
        self.inner.load_state_dict(state)

    def as_function(self) -> tuple[Callable[[dict[str, Any]], dict[str, Any]], dict[str, Any]]:
        """The memory also holds the transforms' state, and a 1 once the episode has begun."""
        policy, memory = self.inner.as_function()
        own = self._episode_state(self._fresh(1))

        def function(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            has_begun = inputs["has_begun"][:, 0] > 0
            with disable_proxy_modes_tracing():
                going_on, beginning = self._fresh(len(has_begun)), self._fresh(len(has_begun))
            self._put(going_on, {key: inputs[key].to(it.dtype) for key, it in own.items()})
            self._put(
                beginning, {key: torch.zeros_like(inputs[key], dtype=it.dtype) for key, it in own.items()}
            )
            no = torch.zeros_like(has_begun)
            going_on.step(inputs, no.float(), no, no)
            beginning.reset(inputs)
            old, new = self._episode_state(going_on), self._episode_state(beginning)
            self._put(going_on, {key: _where(has_begun, it, new.get(key, it)) for key, it in old.items()})
            arrays = going_on.arrays(self.inner.spaces, going_on.latest, inputs)
            outputs = policy(arrays | {key: inputs[key] for key in memory})
            outputs["action"] = going_on.action(self.inner.spaces, outputs["action"])
            state = self._episode_state(going_on) | {"has_begun": ~no[:, None]}
            return outputs | {key: it.float() for key, it in state.items()}

        blank = {key: torch.zeros(*it.shape) for key, it in own.items()}
        return function, memory | blank | {"has_begun": torch.zeros(1, 1)}

    def _pipeline(self, rows: int) -> Pipeline:
        if rows not in self._pipelines:
            self._pipelines[rows] = self._fresh(rows)
        return self._pipelines[rows]

    def _fresh(self, rows: int) -> Pipeline:
        pipeline = tried_pipeline(self.spaces, self._named, rows)
        pipeline.transform.load_state_dict(deepcopy(self._learned), strict=False)
        pipeline.freeze()
        pipeline.latest["action"] = pipeline.env.action_spec.zero()
        return pipeline

    def _observe(self, pipeline: Pipeline, observations: Arrays, first: Array) -> Arrays:
        raw, begins = as_tensors(observations), torch.tensor(first, dtype=torch.bool)
        if not first.all():
            pipeline.step(raw, torch.zeros(len(first)), begins & False, begins & False)
        if first.any():
            pipeline.reset(raw, None if first.all() else begins)
        if self._learned:  # not every transform can be told to stop learning
            pipeline.transform.load_state_dict(deepcopy(self._learned), strict=False)
        arrays = pipeline.arrays(self.inner.spaces, pipeline.latest, raw)
        return {key: it.numpy(force=True) for key, it in arrays.items()}

    def _episode_state(self, pipeline: Pipeline) -> dict[str, Tensor]:
        buffers = {key: it for key, it in pipeline.transform.named_buffers() if key not in self._learned}
        return {f"buffer:{key}": it for key, it in buffers.items() if it.shape[:1] == (pipeline.rows,)} | {
            f"entry:{key}": it for key, it in pipeline.latest.flatten_keys("/").items()
        }

    @staticmethod
    def _put(pipeline: Pipeline, state: dict[str, Tensor]) -> None:
        entries = {key.removeprefix("entry:"): it for key, it in state.items() if key.startswith("entry:")}
        pipeline.latest = TensorDict(entries, [pipeline.rows]).unflatten_keys("/")
        for key, buffer in list(pipeline.transform.named_buffers()):  # copies, or a graph would write to them
            owner, _, name = key.rpartition(".")
            pipeline.transform.get_submodule(owner).register_buffer(
                name, state.get(f"buffer:{key}", buffer).clone()
            )


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(rows.view(-1, *[1] * (chosen.ndim - 1)), other)
