"""Fills some rows of a segment from environments that step NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlplug import Actor, Arrays, CollectorTask, VectorEnv

OUTCOMES = ("done", "terminated", "truncated", "reward")


class ArrayGroup:
    """Indexing a tensor costs as much as a layer, so each view is made once."""

    def __init__(self, env: VectorEnv, actor: Actor, rows: TensorDictBase, task: CollectorTask) -> None:
        self.env, self.actor, stored, next_keys = env, actor, list(task.keys), task.next_keys
        self._in_background = env.steps_in_background
        is_on_host = task.batch_device == "cpu"
        # The environment needs the action in main memory, also where the batch is not.
        self._skipped = int(not is_on_host)
        self._act = actor.bind(["action"] * self._skipped + stored, False, len(stored) if is_on_host else 1)
        self._look_ahead = actor.bind(next_keys, deterministic=True) if next_keys else None

        self._written = {key: rows["next", key].cpu() for key in OUTCOMES}
        self._outcomes = {key: tensor.numpy()[..., 0] for key, tensor in self._written.items()}
        self._uploads = [] if is_on_host else [(rows["next", key], self._written[key]) for key in OUTCOMES]
        self._rewards = list(self._outcomes["reward"].T)
        inputs = actor.inputs | (actor.host if is_on_host else {})
        self._inputs, self._stored = list(inputs.values()), len(stored)
        self._columns: Any = list(zip(*(rows[key].unbind(1) for key in (*inputs, *stored)), strict=True))
        # NumPy copies a few numbers in a fraction of torch's time.
        self._is_small = actor.device == "cpu" and not env.spaces.has_images
        self._outputs: Sequence[Tensor] = ()
        if self._is_small:
            self._columns = [tuple(column.numpy() for column in columns) for columns in self._columns]
        self._next_keys, keys = next_keys, [*env.spaces.fields, *next_keys]
        self._after: dict[str, Any] = {key: rows["next", key] for key in keys}
        # What is next at each step is what was current one step later, or else is current now.
        self._shifted = [it[:, :-1] for it in self._after.values()] + [
            it[:, -1] for it in self._after.values()
        ]
        self._later = [rows[key][:, 1:] for key in keys] + [actor.host[key] for key in env.spaces.fields]
        if self._is_small:
            self._after = {key: tensor.numpy() for key, tensor in self._after.items()}
        self._ends: list[tuple[str, Any, Any]] = []
        """Where an episode ended, what is next instead: the key, the place and the values."""

    def restart(self, seed: int) -> None:
        self._ends.clear()
        self._observe(self.env.restart(seed))
        self.actor.arrays["is_init"].fill(True)

    def begin(self) -> None:
        """Only a step with an end then need write the flags."""
        self._outcomes["terminated"].fill(False)
        self._outcomes["truncated"].fill(False)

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
            self._outcomes["terminated"][:, t] = step.terminated
            self._outcomes["truncated"][:, t] = step.truncated
            rows, lasts = step.ends()
            self._ends += [(key, (rows, t), last) for key, last in lasts.items()]
            if self._look_ahead and len(cut := rows[~step.terminated[rows]]):
                for key, last in lasts.items():
                    arrays[key][rows] = last
                outputs = zip(self._next_keys, self._look_ahead(), strict=False)
                self._ends += [(key, (cut, t), output[cut]) for key, output in outputs]
            arrays["is_init"][rows] = True
        self._observe(step.observation)

    def finish(self) -> None:
        outputs = self._look_ahead()[: len(self._next_keys)] if self._look_ahead else ()
        torch._foreach_copy_(self._shifted, [*self._later, *outputs])
        for key, place, values in self._ends:
            after = self._after[key]
            after[place] = values if self._is_small else torch.as_tensor(values).to(after)
        self._ends.clear()
        np.logical_or(self._outcomes["terminated"], self._outcomes["truncated"], out=self._outcomes["done"])
        for on_device, on_host in self._uploads:
            on_device.copy_(on_host)

    def written_so_far(self) -> dict[str, Tensor]:
        """What it has put under "next" in a segment that is not finished."""
        return self._written

    def state_dict(self) -> dict[str, Any]:
        inputs = {key: it.clone() for key, it in (self.actor.inputs | self.actor.host).items()}
        return {"inputs": inputs, "ends": list(self._ends)} | self.env.save_episodes()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if not self.env.load_episodes(state):
            return False
        for key, tensor in (self.actor.inputs | self.actor.host).items():
            tensor.copy_(state["inputs"][key])
        self._ends = list(state["ends"])
        return True

    def _observe(self, observation: Arrays) -> None:
        for key, array in observation.items():
            self.actor.arrays[key][...] = array
