"""A lean TorchRL collector for a `VectorEnv`."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector

from rlplug.environment import VectorEnv
from rlplug.gradient.actor import Actor
from rlplug.recipe.tables import CompileMode
from rlplug.spaces import Arrays


class VectorCollector(BaseCollector):
    """Yields segments [environments, time] as TorchRL's `Collector` does, without a TensorDict a step.

    It yields the same locked TensorDict each time, refilled. Of the policy's outputs it stores the
    action, recurrent state and `keys`. It also stores `next_keys`, as they are and under "next": the
    policy's outputs for the next observation, which is the true last one where an episode was cut.
    After a termination the entries under "next" belong to the new episode, and must be masked.
    """

    total_frames = -1

    def __init__(
        self,
        env: VectorEnv,
        policy: Any,
        segment_steps: int,
        *,
        seed: int | None = None,
        keys: Sequence[str] = (),
        next_keys: Sequence[str] = (),
        mode: CompileMode = "off",
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.env = env
        self.frames_per_batch = self.requested_frames_per_batch = env.num_envs * segment_steps
        self.actor = actor = Actor(policy, env.restart(seed), mode, device)
        stored = list(dict.fromkeys(["action", *next_keys, *keys]))
        self._act = actor.bind(stored, deterministic=False)
        self._look_ahead = actor.bind(next_keys, deterministic=True) if next_keys else None

        def over_time(row: Tensor, steps: int = segment_steps) -> Tensor:
            return row.new_zeros(len(row), steps, *row.shape[1:])

        flag = torch.zeros(env.num_envs, 1, dtype=torch.bool)
        now = {key: over_time(torch.from_numpy(array)) for key, array in actor.arrays.items()}
        after = {key: torch.zeros_like(now[key]) for key in env.spaces.observations}
        after |= {key: over_time(flag) for key in ("done", "terminated", "truncated")}
        after["reward"] = over_time(flag.float())
        host = TensorDict({**now, "next": after}, [env.num_envs, segment_steps])
        self.batch = host.to(device)
        self._host = None if device == "cpu" else host
        self._now = {key: tensor.numpy() for key, tensor in now.items()}
        self._after = {key: tensor.numpy() for key, tensor in after.items()}

        self.batch.update({key: over_time(actor.example[key]) for key in stored})
        self.batch.update({key: over_time(actor.inputs[key]) for key in actor.memory_keys})
        self.batch["next"].update({key: over_time(actor.example[key]) for key in next_keys})
        self.batch.lock_()
        # Indexing a tensor costs as much as a small layer, so every view is made once.
        self._outputs = list(zip(*(self.batch[key].unbind(1) for key in stored), strict=True))
        self._memories = [(actor.inputs[key], self.batch[key].unbind(1)) for key in actor.memory_keys]
        self._ahead = [self.batch["next", key] for key in next_keys]
        self._shifts = [(self.batch["next", key][:, :-1], self.batch[key][:, 1:]) for key in next_keys]
        self._last = [tensor[:, -1] for tensor in self._ahead]

    def collect(self) -> TensorDictBase:
        actor, inputs, after = self.actor, self.actor.arrays, self._after
        cuts = []
        for t, columns in enumerate(self._outputs):
            for key, array in self._now.items():
                array[:, t] = inputs[key]
            for memory, history in self._memories:
                history[t].copy_(memory)
            outputs = self._act()
            for column, output in zip(columns, outputs, strict=False):
                column.copy_(output)
            if self._memories:
                actor.remember(outputs)

            step = self.env.step_arrays(outputs[0].numpy(force=True))
            after["reward"][:, t, 0] = step.reward
            after["terminated"][:, t, 0] = step.terminated
            after["truncated"][:, t, 0] = step.truncated
            for key, array in step.observation.items():
                after[key][:, t] = array
            inputs["is_init"].fill(False)
            if step.final:
                for index, final in step.final.items():
                    for key, array in final.items():
                        after[key][index, t] = array
                if self._look_ahead and (cut := [i for i in step.final if not step.terminated[i]]):
                    self._observe({key: after[key][:, t] for key in step.observation})
                    cuts.append((cut, t, self._look_ahead()))
                inputs["is_init"][list(step.final)] = True
            self._observe(step.observation)
        np.logical_or(after["terminated"], after["truncated"], out=after["done"])

        if self._look_ahead:
            for ahead, later in self._shifts:
                ahead.copy_(later)
            for column, output in zip(self._last, self._look_ahead(), strict=False):
                column.copy_(output)
            for cut, t, outputs in cuts:
                for ahead, output in zip(self._ahead, outputs, strict=False):
                    ahead[cut, t] = output[cut]
        if self._host is not None:
            self.batch.update_(self._host)
        return self.batch

    def _observe(self, observation: Arrays) -> None:
        for key, array in observation.items():
            self.actor.arrays[key][...] = array

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.collect()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Starts new episodes from this seed."""
        self._observe(self.env.restart(seed))
        self.actor.arrays["is_init"].fill(True)
        return seed + self.env.num_envs

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if close_env:
            self.env.close()

    def state_dict(self) -> OrderedDict[str, Any]:
        """A seed for new episodes, since simulators are not saved."""
        with torch.random.fork_rng([]):
            return OrderedDict(seed=int(torch.randint(2**30, ())))

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        self.set_seed(state_dict["seed"])
