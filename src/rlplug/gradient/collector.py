"""A lean TorchRL collector for a `VectorEnv`."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector

from rlplug.environment import VectorEnv
from rlplug.errors import TrainingError
from rlplug.gradient.actor import Actor
from rlplug.recording.function import Options, Part
from rlplug.spaces import Arrays

NOT_RECORDED = Options(compilers=None)


class VectorCollector(BaseCollector):
    """Yields segments [environments, time] as TorchRL's `Collector` does, without a TensorDict a step.

    It yields the same locked TensorDict each time, refilled. Of the policy's outputs it stores the
    action, recurrent state and `keys`. It also stores `next_keys`, as they are and under "next": the
    policy's outputs for the next observation, which is the true last one where an episode was cut.
    After a termination those outputs belong to the new episode, and must be masked.

    Several equal groups of environments take turns: the policy acts for one while the others step.
    """

    total_frames = -1

    def __init__(
        self,
        env: VectorEnv | list[VectorEnv],
        policy: Any,
        segment_steps: int,
        *,
        seed: int | None = None,
        keys: Sequence[str] = (),
        next_keys: Sequence[str] = (),
        options: Options = NOT_RECORDED,
        device: str = "cpu",
        batch_device: str = "cpu",
    ) -> None:
        super().__init__()
        envs = env if isinstance(env, list) else [env]
        each, count = envs[0].num_envs, envs[0].num_envs * len(envs)
        self.frames_per_batch = self.requested_frames_per_batch = count * segment_steps
        seeds = [None if seed is None else seed + index * each for index in range(len(envs))]
        self.part = Part("policy", [policy], options)
        actors = [Actor(self.part, env.restart(own), device) for env, own in zip(envs, seeds, strict=True)]
        stored, example = list(dict.fromkeys(["action", *next_keys, *keys])), actors[0]

        def over_time(row: Tensor, place: str = batch_device) -> Tensor:
            return row.new_zeros(count, segment_steps, *row.shape[1:], device=place)

        flag = torch.zeros(1, 1, dtype=torch.bool)
        outcomes = {key: over_time(flag, "cpu") for key in ("done", "terminated", "truncated")}
        outcomes["reward"] = over_time(flag.float(), "cpu")
        now = {key: over_time(tensor) for key, tensor in example.inputs.items()}
        now |= {key: over_time(example.example[key]) for key in stored}
        after = {key: torch.zeros_like(now[key]) for key in (*envs[0].spaces.fields, *next_keys)}
        after |= {key: tensor.to(batch_device) for key, tensor in outcomes.items()}
        self.batch = TensorDict({**now, "next": after}, [count, segment_steps]).lock_()

        self._outcomes = {key: tensor.numpy() for key, tensor in outcomes.items()}
        self._uploads = [] if batch_device == "cpu" else [(after[key], outcomes[key]) for key in outcomes]
        self._numbers: list[tuple[str, Any]] = [("a reward", self._outcomes["reward"])]
        for part in (now, after) if "observation" in now else ():
            vectors = part["observation"]
            self._numbers.append(("an observation", vectors.numpy() if vectors.is_cpu else vectors))
        self._time, self._steps, self._groups = 0, segment_steps, list[_Group]()
        for index, (own, actor) in enumerate(zip(envs, actors, strict=True)):
            rows = slice(index * each, (index + 1) * each)
            results = {key: array[rows] for key, array in self._outcomes.items()}
            self._groups.append(_Group(own, actor, self.batch[rows], results, stored, next_keys))

    def fill(self, is_stopping: Callable[[], bool] = bool) -> bool:
        """Steps until the segment is full, and says if it is. After a stop, it goes on where it was."""
        groups, first = self._groups, self._time
        for key in () if first else ("terminated", "truncated"):
            self._outcomes[key].fill(False)  # so that only a step with an end need write them
        while self._time < self._steps and not is_stopping():
            for group in groups:
                if self._time > first:
                    group.receive(self._time - 1)
                group.act(self._time)
            self._time += 1
        for group in groups if self._time > first else ():
            group.receive(self._time - 1)
        return self._time == self._steps

    def collect(self) -> TensorDictBase:
        if self._time < self._steps:
            self.fill()
        self._time = 0
        for group in self._groups:
            group.finish()
        np.logical_or(self._outcomes["terminated"], self._outcomes["truncated"], out=self._outcomes["done"])
        for on_device, on_host in self._uploads:
            on_device.copy_(on_host)
        for name, numbers in self._numbers:
            if not math.isfinite(numbers.sum()) and not math.isfinite(abs(numbers).max()):
                raise TrainingError(f"The environment gave {name} that is NaN, infinite or beyond float32.")
        return self.batch

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.collect()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Starts new episodes from this seed."""
        self._time = 0
        for group in self._groups:
            group.ends.clear()
            group.observe(group.env.restart(seed))
            group.actor.arrays["is_init"].fill(True)
            seed += group.env.num_envs
        return seed

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        for group in self._groups if close_env else ():
            group.env.close()

    def state_dict(self) -> OrderedDict[str, Any]:
        """With the part of a segment that a stop has left."""
        state: OrderedDict[str, Any] = OrderedDict(groups=[group.state_dict() for group in self._groups])
        if self._time:
            outcomes = {key: torch.from_numpy(array) for key, array in self._outcomes.items()}
            state |= {"time": self._time, "batch": self.batch.exclude("next").to_dict(), "outcomes": outcomes}
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> bool:
        """False if the simulators could not be restored, and must be restarted."""
        if not all(
            it.load_state_dict(own) for it, own in zip(self._groups, state_dict["groups"], strict=True)
        ):
            return False
        # A segment of another length cannot be continued, and the steps so far would leave a gap.
        self._time = state_dict.get("time", 0)
        if self._time and state_dict["batch"]["is_init"].shape[:2] != self.batch.shape:
            return False
        for key, saved in state_dict.get("batch", {}).items():
            self.batch[key].copy_(saved)
        for key, saved in state_dict.get("outcomes", {}).items():
            self._outcomes[key][:] = saved.numpy()
        return True


class _Group:
    """Fills some rows of the batch. Indexing a tensor costs as much as a layer, so views are made once."""

    def __init__(
        self,
        env: VectorEnv,
        actor: Actor,
        rows: TensorDictBase,
        outcomes: Arrays,
        stored: list[str],
        next_keys: Sequence[str],
    ) -> None:
        self.env, self.actor, self._outcomes = env, actor, outcomes
        self._in_background = env.steps_in_background
        is_on_host = rows["action"].is_cpu
        # The environment needs the action in main memory, also where the batch is not.
        self._skipped = int(not is_on_host)
        self._act = actor.bind(["action"] * self._skipped + stored, False, len(stored) if is_on_host else 1)
        self._look_ahead = actor.bind(next_keys, deterministic=True) if next_keys else None

        inputs = actor.inputs | (actor.host if is_on_host else {})
        self._inputs, self._stored = list(inputs.values()), len(stored)
        self._columns: Any = list(zip(*(rows[key].unbind(1) for key in (*inputs, *stored)), strict=True))
        self._rewards = list(outcomes["reward"][..., 0].T)
        # NumPy copies a few numbers in a fraction of torch's time.
        self._is_small = actor.device == "cpu" and not env.spaces.has_images
        self._outputs: Sequence[Tensor] = ()
        if self._is_small:
            self._columns = [tuple(column.numpy() for column in columns) for columns in self._columns]
        self._next_keys, keys = next_keys, [*env.spaces.fields, *next_keys]
        self._after = {key: rows["next", key] for key in keys}
        # What is next at each step is what was current one step later, or else is current now.
        self._shifted = [rows["next", key][:, :-1] for key in keys] + [
            rows["next", key][:, -1] for key in keys
        ]
        self._later = [rows[key][:, 1:] for key in keys] + [actor.host[key] for key in env.spaces.fields]
        self.ends: list[tuple[str, Any, Tensor]] = []
        """Where an episode ended, what is next instead: the key, the place and the value."""

    def act(self, t: int) -> None:
        outputs = self._act()
        if outputs is not self._outputs:  # a tape gives the same ones each time
            self._outputs, self._action_array = outputs, outputs[0].numpy()
            sources = [*self._inputs, *outputs[self._skipped : self._skipped + self._stored]]
            self._sources: Any = [it.numpy() for it in sources] if self._is_small else sources
        self._actions = self._action_array.copy()
        if self._in_background:
            self.env.send(self._actions)
        if self._is_small:
            for column, source in zip(self._columns[t], self._sources, strict=True):
                column[...] = source
        else:
            torch._foreach_copy_(self._columns[t], self._sources)
        if self.actor.memory_keys:
            self.actor.remember(outputs)

    def receive(self, t: int) -> None:
        step = self.env.receive() if self._in_background else self.env.step_arrays(self._actions)
        self._rewards[t][:] = step.reward
        arrays = self.actor.arrays
        arrays["is_init"].fill(False)
        if step.final:
            self._outcomes["terminated"][:, t, 0] = step.terminated
            self._outcomes["truncated"][:, t, 0] = step.truncated
            for index, final in step.final.items():
                self.ends += [(key, (index, t), torch.from_numpy(final[key].copy())) for key in final]
            if self._look_ahead and (cut := [index for index in step.final if not step.terminated[index]]):
                for index in cut:
                    for key, array in step.final[index].items():
                        arrays[key][index] = array
                outputs = zip(self._next_keys, self._look_ahead(), strict=False)
                self.ends += [(key, (cut, t), output[cut]) for key, output in outputs]
            arrays["is_init"][list(step.final)] = True
        self.observe(step.observation)

    def finish(self) -> None:
        outputs = self._look_ahead()[: len(self._next_keys)] if self._look_ahead else ()
        torch._foreach_copy_(self._shifted, [*self._later, *outputs])
        for key, place, value in self.ends:
            self._after[key][place] = value.to(self._after[key].device)
        self.ends.clear()

    def observe(self, observation: Arrays) -> None:
        for key, array in observation.items():
            self.actor.arrays[key][...] = array

    def state_dict(self) -> dict[str, Any]:
        inputs = {key: it.clone() for key, it in (self.actor.inputs | self.actor.host).items()}
        return {"inputs": inputs, "ends": list(self.ends)} | self.env.save_episodes()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if not self.env.load_episodes(state):
            return False
        for key, tensor in (self.actor.inputs | self.actor.host).items():
            tensor.copy_(state["inputs"][key])
        self.ends = list(state["ends"])
        return True
