"""Training environments as the algorithm sees them, behind the transforms."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from rlplug.contracts.environment import VectorEnv
from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.contracts.step import Step
from rlplug.gradient.transforms.pipeline import Pipeline
from rlplug.system.errors import TrainingError, UserError


def as_tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(array) for key, array in arrays.items()}


class TransformedVectorEnv(VectorEnv):
    """Scores are counted inside the transforms, and so stay in the environment's own rewards."""

    def __init__(self, env: VectorEnv, spaces: Spaces, named: Sequence[Any]) -> None:
        if env.has_reset_steps:
            raise UserError(
                "would take in the steps that this simulator spends on restarting", "env.transforms"
            )
        super().__init__(copy(spaces), env.num_envs)
        self.inner, self.tally, self.steps_in_background = env, env.tally, env.steps_in_background
        self.pipeline = Pipeline(spaces.raw, named, env.num_envs)

    def reset_arrays(self, seed: int | None) -> Arrays:
        raw = as_tensors(self.inner.restart(seed))
        return self._arrays(self.pipeline.reset(raw), raw)

    def step_arrays(self, actions: Array) -> Step:
        return self._transformed(self.inner.step_arrays(self._raw_actions(actions)))

    def send(self, actions: Array) -> None:
        self.inner.send(self._raw_actions(actions))

    def receive(self) -> Step:
        return self._transformed(self.inner.receive())

    def save_episodes(self) -> dict[str, Any]:
        own = {"transforms": self.pipeline.transform.state_dict(), "entries": self.pipeline.latest.to_dict()}
        return self.inner.save_episodes() | own

    def load_episodes(self, state: dict[str, Any]) -> bool:
        self.pipeline.transform.load_state_dict(state["transforms"])
        self.pipeline.latest = TensorDict(state["entries"], [self.num_envs])
        return self.inner.load_episodes(state)

    def _raw_actions(self, actions: Array) -> Array:
        return self.pipeline.action(self.spaces, torch.tensor(actions)).numpy(force=True)

    def _transformed(self, step: Step) -> Step:
        raw, (reward, terminated, truncated) = (
            as_tensors(step.next_observation()),
            map(torch.tensor, step[1:4]),
        )
        after = self.pipeline.step(raw, reward, terminated, truncated)
        if not torch.equal(after["done"][:, 0], ended := terminated | truncated):
            raise TrainingError("One of env.transforms changes where episodes end, which takes a wrapper.")
        step = step._replace(reward=after["reward"].numpy(force=True)[:, 0])
        lasts = self._arrays(after, raw)
        if not ended.any():
            return step._replace(observation=lasts, final={})
        raw = as_tensors(step.observation)
        return step._replace(observation=self._arrays(self.pipeline.reset(raw, ended), raw), final=lasts)

    def _arrays(self, entries: TensorDictBase, raw: dict[str, torch.Tensor]) -> Arrays:
        return {
            key: it.numpy(force=True) for key, it in self.pipeline.arrays(self.spaces, entries, raw).items()
        }
