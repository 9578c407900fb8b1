"""`Spaces.encode` and `Spaces.decode` for batches of tensors, and their inverses.

A part is known here by its path of keys in the observation, which is () if that is no Dict or Tuple.
"""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from rlplug.contracts.space_parts import PaddedSet, choices_of, dotted_name
from rlplug.contracts.spaces import Spaces, channels_last, is_large_discrete

Parts = Mapping[tuple[Any, ...], Tensor]


def torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def join_parts(spaces: Spaces, parts: Parts) -> dict[str, Tensor]:
    """From a batch of each part to the arrays of `spaces.fields`, apart from any mask."""
    arrays, vectors, kind = {}, [], torch.float32 if spaces.origin is None else torch.float64
    for path, leaf in spaces.leaves:
        part = parts[path]
        if isinstance(leaf, PaddedSet):
            vectors.append(part[..., 0].sum(1, keepdim=True).to(kind))
            continue
        flat, constant = part.reshape(len(part), prod(leaf.shape)), _on_device_of(part)
        if image := spaces.image_key(path):
            arrays[image] = channels_last(part.reshape(len(part), *leaf.shape), 1).contiguous()
        elif spaces.is_compact and is_large_discrete(leaf):
            vectors.append((flat - int(leaf.start)).to(kind))
        elif isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
            starts, counts = choices_of(leaf)
            choices = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
            repeated = flat.index_select(1, constant(np.arange(len(counts)).repeat(counts)))
            vectors.append((repeated == constant(choices)).to(kind))
        else:
            vectors.append(flat.to(kind))
    if vectors:
        joined = torch.cat(vectors, 1)
        arrays["observation"] = (
            joined if spaces.origin is None else (joined - constant(spaces.origin)).float()
        )
    for key, field in spaces.parts.items():
        part = parts[spaces.paths[key]]
        part = part if key in spaces.sets else part.reshape(len(part), *field.shape)
        arrays[key] = part.to(torch_type(field.dtype))
    return arrays


def split_parts(spaces: Spaces, arrays: Mapping[str, Tensor]) -> dict[tuple[Any, ...], Tensor]:
    """From a batch of the arrays to each part, in its own shape and type."""
    parts = {}
    for (path, leaf), key in zip(spaces.leaves, spaces.paths, strict=True):
        if image := spaces.image_layout(path):
            flat = arrays[image[0]].flatten(1)
            part = flat.index_select(1, _on_device_of(flat)(image[1].ravel().argsort()))
        elif key in spaces.parts:
            part = arrays[key]
        else:
            part = _unflatten(spaces, leaf, arrays["observation"], spaces.spans[path])
        parts[path] = part if key in spaces.sets else part.reshape(len(part), *leaf.shape)
    return parts


def parts_by_name(spaces: Spaces, observations: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From a network's inputs. Images and floats are as in the joined view; whole numbers are as given."""
    parts = {}
    for key, (path, leaf) in zip(spaces.paths, spaces.leaves, strict=True):
        if image := spaces.image_key(path):
            part = observations[image]
        elif leaf.dtype.kind == "f" and key not in spaces.sets:
            part = observations["observation"][:, spaces.spans[path]]
            part = part.reshape(len(part), *leaf.shape)
        else:
            part = observations[key]
        parts[dotted_name(path)] = part
    return parts


def split_actions(spaces: Spaces, actions: Tensor) -> dict[tuple[Any, ...], Tensor]:
    """From the policy's actions to each part of the environment's."""
    layout, constant, parts = spaces.actions, _on_device_of(actions), {}
    flat, first = actions.reshape(len(actions), prod(layout.shape)), len(layout.counts)
    for path, leaf, span in layout.parts:
        if isinstance(leaf, gym.Box):
            bounds = layout.middle, layout.radius, layout.low, layout.high
            middle, radius, low, high = (
                constant(it[span.start - first : span.stop - first]).float() for it in bounds
            )
            part = (middle + radius * flat[:, span]).maximum(low).minimum(high)
            part = part if leaf.dtype.kind == "f" else part.round().long()  # type: ignore[union-attr]
        else:
            part = flat[:, span].long() + constant(layout.starts[span])
        parts[path] = part.reshape(len(part), *leaf.shape)
    return parts


def decode_actions(spaces: Spaces, actions: Tensor) -> Tensor:
    """`split_actions` for an action that is no Dict or Tuple."""
    return split_actions(spaces, actions)[()]


def encode_actions(spaces: Spaces, actions: Tensor) -> Tensor:
    """The inverse of `decode_actions`."""
    layout, constant = spaces.actions, _on_device_of(actions)
    flat = actions.reshape(len(actions), prod(layout.shape))
    if layout.counts:
        return (flat.long() - constant(layout.starts)).reshape(len(flat), *layout.shape)
    return (
        (flat - constant(layout.middle)) / constant(np.where(layout.radius > 0, layout.radius, 1))
    ).float()


def _unflatten(spaces: Spaces, leaf: Any, vectors: Tensor, span: slice) -> Tensor:
    flat, constant = vectors[:, span], _on_device_of(vectors)
    if isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
        starts, counts = choices_of(leaf)
        return torch.stack([it.argmax(1) for it in flat.split(counts.tolist(), 1)], 1) + constant(starts)
    return (flat if spaces.origin is None else flat + constant(spaces.origin[span])).to(
        torch_type(leaf.dtype)
    )


def _on_device_of(tensor: Tensor) -> Any:
    if tensor.is_cpu:
        return torch.tensor
    return lambda array: _constant(array.tobytes(), array.dtype, array.shape, tensor.device)


@lru_cache(maxsize=256)
def _constant(content: bytes, dtype: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A transfer at each step would make the host wait for the device."""
    return torch.tensor(np.frombuffer(content, dtype).reshape(shape), device=device)
