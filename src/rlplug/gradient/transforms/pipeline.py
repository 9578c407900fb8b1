"""Passes one batch of environments through the transforms, step by step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import CatFrames, Compose, ObservationNorm, StepCounter, TransformedEnv, VecNorm, VecNormV2

from rlplug.contracts.conversions import decode_actions, encode_actions, join_parts, split_parts
from rlplug.contracts.spaces import Spaces
from rlplug.gradient.transforms.stand_in import KEY, StandIn, entry_names
from rlplug.system.errors import UserError
from rlplug.system.named import find_named

Tensors = Mapping[str, Tensor]


class Pipeline:
    """It takes the arrays of the `raw` spaces, and gives TensorDicts with the transformed entries."""

    def __init__(self, raw: Spaces, named: Sequence[Any], rows: int) -> None:
        self.raw, self.rows, self._names = raw, rows, entry_names(raw)
        lone = next(iter(self._names.values())) if len(self._names) == 1 else None
        self.env = TransformedEnv(StandIn(raw, rows), Compose(*(_make(it, lone) for it in named)))
        self.transform: Any = self.env.transform
        self.env.specs  # noqa: B018 - some transforms make their buffers when they are first asked for specs
        self.latest: TensorDictBase = TensorDict({}, [rows])
        """The last observation and what was done in it, from which a step goes on."""

    def freeze(self) -> None:
        for module in self.transform.modules():
            if isinstance(module, VecNorm | VecNormV2):
                module.freeze()

    def reset(self, arrays: Tensors, where: Tensor | None = None) -> TensorDictBase:
        """Begins new episodes in the rows that `where` marks, or else in all."""
        asked = (
            TensorDict({}, [self.rows]) if where is None else self.latest.copy().set("_reset", where[:, None])
        )
        fresh = self.transform._reset(asked, self._entries(arrays, torch.zeros(self.rows, dtype=torch.bool)))
        if where is not None:
            kept = [key for key in fresh.keys(True, True) if key in self.latest.keys(True)]
            fresh = fresh.select(*kept).where(where, self.latest.select(*kept))
        self.latest = fresh
        return fresh

    def action(self, spaces: Spaces, chosen: Tensor) -> Tensor:
        """From the action that a policy with these spaces has chosen to the one for the raw spaces."""
        spec, action = self.env.action_spec, decode_actions(spaces, chosen)
        self.latest = self.latest.copy().set("action", action.reshape(spec.shape).to(spec.dtype))
        return encode_actions(self.raw, self.transform.inv(self.latest)["action"])

    def step(self, arrays: Tensors, reward: Tensor, terminated: Tensor, truncated: Tensor) -> TensorDictBase:
        after = self._entries(arrays, terminated, truncated).set("reward", reward.float()[:, None])
        self.latest = self.transform._step(self.latest, after)
        return self.latest

    def arrays(self, spaces: Spaces, entries: TensorDictBase, raw_arrays: Tensors) -> dict[str, Tensor]:
        """What a policy with these spaces reads. An image that has become floats is rounded to bytes."""
        parts = {}
        for path, _ in spaces.leaves:
            parts[path] = part = entries[path]
            if spaces.image_layout(path) and part.is_floating_point():
                box = self.env.observation_spec[path].space
                low, high = float(box.low.min()), float(box.high.max())
                parts[path] = ((part - low) * (255 / (high - low))).round().clamp(0, 255).byte()
        return join_parts(spaces, parts) | {
            key: raw_arrays[key] for key in raw_arrays if key == "action_mask"
        }

    def _entries(
        self, arrays: Tensors, terminated: Tensor, truncated: Tensor | None = None
    ) -> TensorDictBase:
        truncated = terminated if truncated is None else truncated
        entries = {self._names[path]: part.clone() for path, part in split_parts(self.raw, arrays).items()}
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        return TensorDict(entries, [self.rows]).update(
            {key: it[:, None].clone() for key, it in flags.items()}
        )


def _make(named: Any, lone_entry: tuple[str, ...] | None) -> Any:
    """It fills in the arguments that have only one sensible value here."""
    maker = find_named(named, "torchrl.envs:Transform", KEY)
    usual: dict[str, Any] = {"reduce_batch_dims": True}
    if maker.func in (CatFrames, ObservationNorm, VecNormV2) and lone_entry:
        usual["in_keys"] = list(lone_entry)
    if maker.func is CatFrames:
        usual |= {"N": 4, "dim": -3 if lone_entry == ("pixels",) else -1}
    transform = maker(**{key: value for key, value in usual.items() if maker.takes(key)})
    if isinstance(transform, StepCounter) and transform.max_steps is not None:
        raise UserError("cannot end episodes. For a time limit, set env.max_episode_steps.", KEY)
    return transform
