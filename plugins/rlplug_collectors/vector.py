"""The default collector."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlplug import Collector, CollectorTask, TensorEnv
from rlplug_collectors.array_group import ArrayGroup
from rlplug_collectors.tensor_group import TensorGroup


class VectorCollector(Collector):
    """Gives the segments of TorchRL's `Collector` without a TensorDict a step: one locked batch, refilled.

    Several groups of environments take turns: the policy acts for one while the others step.
    """

    def __init__(self, settings: Any, task: CollectorTask) -> None:
        super().__init__(settings, task)
        actors, shape = (
            [task.make_actor(env.num_envs) for env in task.envs],
            (self.num_envs, task.segment_steps),
        )

        def over_time(row: Tensor) -> Tensor:
            return row.new_zeros(*shape, *row.shape[1:], device=task.batch_device)

        now = {key: over_time(tensor) for key, tensor in actors[0].inputs.items()}
        now |= {key: over_time(actors[0].example[key]) for key in task.keys}
        after = {key: torch.zeros_like(now[key]) for key in (*task.envs[0].spaces.fields, *task.next_keys)}
        after |= {key: torch.zeros_like(now["is_init"]) for key in ("done", "terminated", "truncated")}
        after["reward"] = torch.zeros_like(now["is_init"], dtype=torch.float32)
        self.batch = TensorDict({**now, "next": after}, shape).lock_()
        self._time = 0
        self._groups: list[ArrayGroup | TensorGroup] = [
            TensorGroup(env, actor, rows, task)
            if isinstance(env, TensorEnv)
            else ArrayGroup(env, actor, rows, task)
            for env, actor, rows in zip(task.envs, actors, self.batch.chunk(len(actors)), strict=True)
        ]

    def restart(self, seed: int) -> None:
        self._time = 0
        for index, group in enumerate(self._groups):
            group.restart(seed + index * group.env.num_envs)

    def fill(self, is_stopping: Callable[[], bool] = bool) -> bool:
        """After a stop, it goes on where it was."""
        groups, first, steps = self._groups, self._time, self.task.segment_steps
        for group in () if first else groups:
            group.begin()
        while self._time < steps and not is_stopping():
            for group in groups:
                if self._time > first:
                    group.receive(self._time - 1)
                group.act(self._time)
            self._time += 1
        for group in groups if self._time > first else ():
            group.receive(self._time - 1)
        return self._time == steps

    def collect(self) -> TensorDictBase:
        if self._time < self.task.segment_steps:
            self.fill()
        self._time = 0
        for group in self._groups:
            group.finish()
        return self.batch

    def state_dict(self) -> OrderedDict[str, Any]:
        """With the part of a segment that a stop has left."""
        state: OrderedDict[str, Any] = OrderedDict(groups=[group.state_dict() for group in self._groups])
        if self._time:
            written = [group.written_so_far() for group in self._groups]
            outcomes = {key: torch.cat([it[key] for it in written]) for key in written[0]}
            state |= {"time": self._time, "batch": self.batch.exclude("next").to_dict(), "outcomes": outcomes}
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> bool:
        groups = self._groups
        if not all(it.load_state_dict(own) for it, own in zip(groups, state_dict["groups"], strict=True)):
            return False
        # A segment of another length cannot be continued, and the steps so far would leave a gap.
        self._time = state_dict.get("time", 0)
        if self._time and state_dict["batch"]["is_init"].shape[:2] != self.batch.shape:
            return False
        for key, saved in state_dict.get("batch", {}).items():
            self.batch[key].copy_(saved)
        for key, saved in state_dict.get("outcomes", {}).items():
            for group, rows in zip(groups, saved.chunk(len(groups)), strict=True):
                group.written_so_far()[key].copy_(rows)
        return True
