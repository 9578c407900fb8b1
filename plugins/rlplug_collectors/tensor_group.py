"""Fills some rows of a segment from environments that step tensors, which stay on their device."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlplug import Actor, CollectorTask, TensorEnv


class TensorGroup:
    def __init__(self, env: TensorEnv, actor: Actor, rows: TensorDictBase, task: CollectorTask) -> None:
        self.env, self.actor, self._rows, self._next_keys = env, actor, rows, task.next_keys
        self._act = actor.bind_on_device(task.keys, deterministic=False)
        self._look_ahead = actor.bind_on_device(task.next_keys, deterministic=True)
        self._after = dict(rows["next"].items())
        self._columns = list(zip(*(rows[key].unbind(1) for key in (*actor.inputs, *task.keys)), strict=True))
        self._steps = [{key: it[:, t] for key, it in self._after.items()} for t in range(task.segment_steps)]

    def restart(self, seed: int) -> None:
        self.env.tally.forget_unfinished()
        self._observe(self.env.reset_tensors(seed))
        self.actor.inputs["is_init"].fill_(True)

    def begin(self) -> None:
        """Each step writes all that it has."""

    def act(self, t: int) -> None:
        outputs, columns = self._act(), self._columns[t]
        torch._foreach_copy_(columns, [*self.actor.inputs.values(), *outputs][: len(columns)])
        self._actions = outputs[0].to(self.env.tensor_device, copy=True)
        self.actor.remember(outputs)

    def receive(self, t: int) -> None:
        step: Any = self.env.step_tensors(self._actions)
        after, is_init, done = self._steps[t], self.actor.inputs["is_init"], step.terminated | step.truncated
        for key, value in zip(("reward", "terminated", "truncated", "done"), (*step[1:4], done), strict=True):
            after[key].copy_(value[:, None])
        for key, upcoming in step.observation.items():
            after[key].copy_(step.final[key].where(done.view(-1, *[1] * (upcoming.ndim - 1)), upcoming))
        if self._next_keys and step.truncated.any():
            self._observe({key: after[key] for key in step.observation})
            is_init.fill_(False)
            for key, output in zip(self._next_keys, self._look_ahead(), strict=False):
                after[key].copy_(output)
        self._observe(step.observation)
        is_init.copy_(done[:, None])

    def finish(self) -> None:
        """Where no episode was cut, the next output is the one of the following step."""
        is_cut = self._after["truncated"] & ~self._after["terminated"]
        for key, last in zip(self._next_keys, self._look_ahead() if self._next_keys else (), strict=False):
            after = self._after[key]
            later = torch.cat([self._rows[key][:, 1:], last[:, None].to(after.device)], 1)
            after.copy_(after.where(is_cut.view(*after.shape[:2], *[1] * (after.ndim - 2)), later))

    def written_so_far(self) -> dict[str, Tensor]:
        return self._after

    def state_dict(self) -> dict[str, Any]:
        return {
            "inputs": {key: it.clone() for key, it in self.actor.inputs.items()}
        } | self.env.save_episodes()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if is_restored := self.env.load_episodes(state):
            self._observe(state["inputs"])
        return is_restored

    def _observe(self, observation: dict[str, Tensor]) -> None:
        for key, tensor in observation.items():
            self.actor.inputs[key].copy_(tensor)
