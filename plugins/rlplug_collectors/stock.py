"""TorchRL's own `Collector`, with what a learner needs besides: the next outputs, and an exact resume."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl import collectors

from rlplug import Collector, CollectorTask, VectorEnv


class TorchRLCollector(Collector):
    def __init__(self, settings: Any, task: CollectorTask) -> None:
        super().__init__(settings, task)
        self._groups = [_Group(env, task) for env in task.envs]

    def restart(self, seed: int) -> None:
        for index, group in enumerate(self._groups):
            group.restart(seed + index * group.env.num_envs)

    def fill(self, is_stopping: Callable[[], bool]) -> bool:
        """It cannot pause, and shows at each step that it has not hung."""
        for group in self._groups:
            group.on_step = is_stopping
        return super().fill(is_stopping)

    def collect(self) -> TensorDictBase:
        return torch.cat([group.collect() for group in self._groups]).to(self.task.batch_device)  # type: ignore[misc]

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(groups=[group.state_dict() for group in self._groups])

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> bool:
        return all(
            it.load_state_dict(own) for it, own in zip(self._groups, state_dict["groups"], strict=True)
        )


class _Group:
    """One TorchRL collector. Its policy keeps "is_init" and the recurrent state, which a resume needs."""

    def __init__(self, env: VectorEnv, task: CollectorTask) -> None:
        self.env, self.task = env, task
        self.on_step: Callable[[], Any] = bool
        inputs = TensorDict(task.make_actor(env.num_envs).inputs, [env.num_envs])
        self.memory = inputs.select(*task.memory_keys).cpu()

    def restart(self, seed: int) -> None:
        self.env.stand_at(self.env.restart(seed), np.ones(self.env.num_envs, bool))
        self._begin()

    def collect(self) -> TensorDictBase:
        batch, task, fields = next(self._batches), self.task, self.env.spaces.fields
        segment = batch.select(*fields, "is_init", *task.memory_keys, *task.keys)
        segment["next"] = batch["next"].select(*fields, "reward", "done", "terminated", "truncated")
        if task.next_keys:
            seen = batch["next"].select(*fields, *task.memory_keys)
            seen["is_init"] = torch.zeros_like(batch["is_init"])
            outputs = task.act(seen.reshape(-1), False).select(*task.next_keys)
            segment["next"].update(outputs.cpu().reshape(segment.shape))
        return segment.rename_(None)

    def state_dict(self) -> dict[str, Any]:
        observation, is_first = self.env.standing()
        inputs = {key: torch.tensor(array) for key, array in (observation | {"is_init": is_first}).items()}
        return {"inputs": inputs, "memory": self.memory.to_dict()} | self.env.save_episodes()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if not self.env.load_episodes(state):
            return False
        arrays = {key: tensor.numpy() for key, tensor in state["inputs"].items()}
        self.env.stand_at({key: arrays[key] for key in self.env.spaces.fields}, arrays["is_init"])
        self.memory.update(state["memory"])
        self._begin()
        return True

    def _begin(self) -> None:
        """TorchRL resets the environment, which stands still for that, and tries the policy once."""
        memory = self.memory
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            self.collector = collectors.Collector(
                self.env,
                self._policy,
                frames_per_batch=self.env.num_envs * self.task.segment_steps,
                trust_policy=True,
                track_traj_ids=False,
                auto_register_policy_transforms=False,
            )
        self.memory, self._batches = memory, iter(self.collector)

    def _policy(self, data: TensorDictBase) -> TensorDictBase:
        self.on_step()
        inputs = data.select(*self.env.spaces.fields).update(self.memory)
        inputs["is_init"] = torch.tensor(self.env.standing()[1])[:, None]
        memory_keys = (("next", key) for key in self.task.memory_keys)
        outputs = self.task.act(inputs.copy(), True).select(*self.task.keys, *memory_keys).cpu()
        self.memory = outputs["next"].clone() if self.task.memory_keys else self.memory
        return data.update(inputs).update(outputs)
