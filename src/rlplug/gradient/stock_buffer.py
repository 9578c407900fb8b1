"""Lets any TorchRL replay buffer take segments, and saves it as plain data."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import ListStorage, MultiStep, PrioritizedSampler, ReplayBuffer, TensorStorage
from torchrl.envs import Transform

from rlplug.recipe.setup import Setup
from rlplug.system.errors import UserError

TREES = ("_sum_tree", "_min_tree")


class SegmentsToRows(Transform):
    """On the way into a buffer, makes n-step transitions of a segment, or leaves it as sequences.

    A window waits for its last step, so the newest n - 1 steps of each environment are held back.
    """

    def __init__(self, n_step: int, gamma: float, keeps_sequences: bool = False) -> None:
        super().__init__()
        self.n_step, self._keeps_sequences = 1 if keeps_sequences else n_step, keeps_sequences
        self._windows = MultiStep(max(gamma, 1e-30), self.n_step).forward
        self._held: TensorDictBase | None = None

    def _inv_call(self, segment: TensorDictBase) -> TensorDictBase | None:
        steps = segment.clone()  # a collector refills its batch
        steps["steps_to_next_obs"] = torch.ones_like(steps["next", "reward"])
        if self.n_step > 1:
            steps = self._as_windows(steps)
        if not steps.shape[1]:
            return None
        return steps if self._keeps_sequences else steps.transpose(0, 1).reshape(-1)

    def forward(self, sample: TensorDictBase) -> TensorDictBase:
        """A prioritized sampler then puts its own weights in their place."""
        return sample.copy().set("priority_weight", torch.ones(sample.shape))

    def get_extra_state(self) -> Any:
        return None if self._held is None else self._held.to_dict()

    def set_extra_state(self, state: Any) -> None:
        self._held = None if state is None else TensorDict(state, state["is_init"].shape[:2])

    def _as_windows(self, steps: TensorDictBase) -> TensorDictBase:
        if self._held is not None:
            self._held["next", "done"][:, -1] |= steps["is_init"][:, 0]  # an episode that was given up
            steps = torch.cat([self._held, steps], 1)  # type: ignore[list-item, assignment]
        self._held = steps[:, 1 - self.n_step :].clone()
        steps["next", "has_ended"] = steps["next", "done"]  # TorchRL would keep the first step's flag
        windows = self._windows(steps)
        windows["steps_to_next_obs"] = windows["steps_to_next_obs"].float().view(*steps.shape, 1)
        windows["next", "done"] = windows.pop(("next", "has_ended"))
        return windows.select(*self._held.keys(True, True))[:, : 1 - self.n_step]


def make_buffer(setup: Setup, has_sequences: bool) -> Any:
    choice = setup.recipe.buffer
    assert choice is not None, "the algorithm's record needs `buffer` among its defaults"
    buffer = choice.load()(choice.settings, setup)
    if not isinstance(buffer, Sized):
        raise UserError(f"{choice.name} has no `__len__`, which says if it can be sampled", "buffer.name")
    # TorchRL's own `extend` knows nothing of segments.
    if isinstance(buffer, ReplayBuffer) and type(buffer).extend.__module__.startswith("torchrl."):
        n_step = dict(setup.settings).get("n_step", 1)
        buffer.append_transform(SegmentsToRows(n_step, setup.settings.gamma, has_sequences))
    return buffer


def buffer_state(buffer: Any) -> dict[str, Any]:
    """TorchRL's own has a storage's empty rows, lacks their batch size, and holds C++ trees."""
    state = buffer.state_dict()
    if _has_stock_state(buffer):
        rows: Any = buffer.storage[:] if len(buffer) else TensorDict()
        rows = torch.stack(rows) if isinstance(rows, list) else rows
        state = state | {"_storage": {"rows": rows.clone().to_dict(), "shape": tuple(rows.shape)}}
        if isinstance(buffer.sampler, PrioritizedSampler):
            leaves = np.arange(len(buffer))
            state["_sampler"] |= {key: np.asarray(state["_sampler"][key][leaves]) for key in TREES}
    return state


def load_buffer_state(buffer: Any, state: dict[str, Any]) -> None:
    if _has_stock_state(buffer):
        rows = _saved_rows(state["_storage"])
        state = state | {"_storage": buffer.storage.state_dict()}
        if isinstance(buffer.sampler, PrioritizedSampler):
            trees = {key: buffer.sampler.state_dict()[key] for key in TREES}
            for key, tree in trees.items() if rows.ndim else ():
                tree[np.arange(len(state["_sampler"][key]))] = state["_sampler"][key]
            state["_sampler"] = state["_sampler"] | trees
        buffer.load_state_dict(state)
        if rows.ndim:
            buffer.storage.set(torch.arange(len(rows)), rows)
    else:
        buffer.load_state_dict(state)


def _has_stock_state(buffer: Any) -> bool:
    is_stock = isinstance(buffer, ReplayBuffer) and type(buffer).state_dict.__module__.startswith("torchrl.")
    return is_stock and isinstance(buffer.storage, TensorStorage | ListStorage)


def _saved_rows(saved: dict[str, Any]) -> TensorDictBase:
    if "rows" in saved:
        return TensorDict(saved["rows"], saved["shape"])
    # Format 2 has TorchRL's own state, with flat keys.
    flat = {key: it[: saved["_len"]] for key, it in saved["_storage"].items() if torch.is_tensor(it)}
    return TensorDict(flat, [saved["_len"]] if flat else []).unflatten_keys(".")
