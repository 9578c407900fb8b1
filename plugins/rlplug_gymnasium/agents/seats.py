"""Turns what happens to the agents of one group into the segments that an ordinary learner takes."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlplug import Array, Arrays, Collector, CollectorTask, EnvironmentSource, Spaces, Step, VectorEnv
from rlplug_gymnasium.agents.play import Arrival
from rlplug_gymnasium.agents.players import encode

ROW = "row"


class Rows(VectorEnv):
    """What a group's learner takes for its environments. It is the `World` that is stepped."""

    has_reset_steps = True  # the learner fills the places of absent agents as it does those

    def reset_arrays(self, seed: int | None) -> Arrays:
        raise NotImplementedError

    def step_arrays(self, actions: Array) -> Step:
        raise NotImplementedError


class RowSource(EnvironmentSource):
    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        return Rows(copy(self.spaces), num_envs)


class Seats(Collector):
    """A row is one agent in one copy, and has only the steps at which that agent has acted.

    A segment is due when a row is full or, for a buffer, when all are or one is far ahead. A row that is
    shorter is cut at its last step.
    """

    def __init__(
        self, task: CollectorTask, members: Sequence[Any], seats: Sequence[Any], is_replayed: bool
    ) -> None:
        super().__init__(None, task)
        self.spaces, self._members = task.envs[0].spaces, members
        self.rows = {seat: row for row, seat in enumerate(seats)}
        self._most = 2 * task.segment_steps + 8 if is_replayed else task.segment_steps
        self._marks_cuts = is_replayed or not any(key.endswith("_memory") for key in task.memory_keys)
        # Kept activations would be stale, since a step may wait for its outcome while the weights change.
        self._keys = [key for key in task.keys if "_kept_" not in key]
        self._actor = task.make_actor(self.num_envs)
        self._act = self._actor.bind(self._keys, False)
        self._open: dict[Any, Array] = {}
        """Each row's last observation and action, which wait for their outcome."""
        self._segment: tuple[TensorDictBase, dict[Any, Array]] | None = None
        self.forget()

    def forget(self) -> None:
        self._steps: list[dict[Any, Array]] = []
        self._counts, self._was_cut = np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs, bool)

    def restart(self, seed: int) -> None:
        """One group cannot restart the episodes of all."""

    @property
    def is_due(self) -> bool:
        return bool(self._counts.max() >= self._most or self._counts.min() >= self.task.segment_steps)

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        arrays = encode(self.spaces, self._members, arrivals)
        rows = np.array([self.rows[it.copy, it.agent] for it in arrivals])
        rewards, *flags = np.array([it[-4:] for it in arrivals], np.float32).T[..., None]
        terminated, truncated, is_first = (it != 0 for it in flags)
        ended = terminated | truncated
        if len(known := (~is_first[:, 0]).nonzero()[0]):
            outcome = {
                "reward": np.nan_to_num(rewards, nan=np.inf, posinf=np.inf),
                "terminated": terminated,
                "truncated": truncated,
                "done": ended,
            }
            steps = {key: it[rows[known]] for key, it in self._open.items()} | {ROW: rows[known]}
            self._steps.append(steps | {("next", key): it[known] for key, it in (arrays | outcome).items()})
            self._counts[rows[known]] += 1
        goes_on = (~ended[:, 0]).nonzero()[0]
        for key, array in (arrays | {"is_init": is_first}).items():
            self._actor.arrays[key][rows[goes_on]] = array[goes_on]

    def __call__(self, arrivals: Sequence[Arrival]) -> list[Any]:
        """Acts for these, which it has received."""
        actor, rows = self._actor, [self.rows[it.copy, it.agent] for it in arrivals]
        outputs, memory_keys = self._act(), self.task.memory_keys
        names = [*self._keys, *(("next", key) for key in memory_keys)]
        tensors = {key: actor.inputs[key] for key in memory_keys} | dict(zip(names, outputs, strict=True))
        for key, array in (actor.arrays | {key: it.numpy(force=True) for key, it in tensors.items()}).items():
            if key not in self._open:
                self._open[key] = np.zeros_like(array)
            self._open[key][rows] = array[rows]
        actor.remember(outputs, rows)
        return self.spaces.decode(self._open["action"][rows])

    def collect(self) -> TensorDictBase:
        steps, length = self._joined_steps(), self.task.segment_steps
        order = steps[ROW].argsort(kind="stable")
        rows = steps[ROW][order]
        times = np.arange(len(rows)) - (self._counts.cumsum() - self._counts)[rows]
        fits = times < length
        batch, arrays = self._segment or self._allocate(steps)
        arrays["next", "reward"][...] = np.nan
        for key in arrays.keys() & steps.keys():
            arrays[key][rows[fits], times[fits]] = steps[key][order[fits]]
        is_short, filled = self._counts < length, np.minimum(self._counts, length)
        lasts = (short := (is_short & (filled > 0)).nonzero()[0]), filled[short] - 1
        arrays["next", "truncated"][lasts] |= ~arrays["next", "done"][lasts]
        arrays["next", "done"][lasts] = True
        arrays["is_init"][:, 0, 0] |= self._was_cut & self._marks_cuts
        self._look_ahead(
            batch,
            {
                key: (steps["next", key][order[fits]], rows[fits], times[fits])
                for key in self.task.memory_keys
            },
        )
        self._steps = [] if fits.all() else [{key: it[order[~fits]] for key, it in steps.items()}]
        self._counts, self._was_cut = self._counts - filled, is_short
        return batch if self.task.batch_device == "cpu" else batch.to(self.task.batch_device)

    def state_dict(self) -> OrderedDict[str, Any]:
        inputs = {key: it.clone() for key, it in (self._actor.inputs | self._actor.host).items()}
        steps = [self._joined_steps()] if self._steps else []
        return OrderedDict(
            inputs=inputs, open=self._open, steps=steps, counts=self._counts, was_cut=self._was_cut
        )

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> bool:
        for key, tensor in (self._actor.inputs | self._actor.host).items():
            tensor.copy_(state_dict["inputs"][key])
        self._open, self._steps, self._counts, self._was_cut = deepcopy(
            [state_dict[key] for key in ("open", "steps", "counts", "was_cut")]
        )
        return True

    def _joined_steps(self) -> dict[Any, Array]:
        return {key: np.concatenate([it[key] for it in self._steps]) for key in self._steps[0]}

    def _allocate(self, steps: dict[Any, Array]) -> tuple[TensorDictBase, dict[Any, Array]]:
        shape, left_out = (
            (self.num_envs, self.task.segment_steps),
            {ROW, *(("next", it) for it in self.task.memory_keys)},
        )
        examples = {key: it for key, it in steps.items() if key not in left_out}
        examples |= {("next", key): steps[key] for key in self.task.next_keys}
        arrays = {key: np.zeros((*shape, *it.shape[1:]), it.dtype) for key, it in examples.items()}
        self._segment = (
            TensorDict({key: torch.from_numpy(it) for key, it in arrays.items()}, shape).lock_(),
            arrays,
        )
        return self._segment

    def _look_ahead(self, batch: TensorDictBase, memories: dict[str, Any]) -> None:
        if not self.task.next_keys:
            return
        seen = batch["next"].select(*self.spaces.fields).set("is_init", torch.zeros_like(batch["is_init"]))
        for key, (values, *places) in memories.items():
            seen[key] = torch.zeros_like(batch[key])
            seen[key][*places] = torch.from_numpy(values)
        outputs = self.task.act(seen.reshape(-1), False)
        for key in self.task.next_keys:
            batch["next", key].copy_(outputs[key].view_as(batch[key]))
