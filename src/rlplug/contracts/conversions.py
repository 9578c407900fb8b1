"""`Spaces.encode` and `Spaces.decode` for batches of tensors, and their inverses.

A part is known here by its path of keys in the observation, which is () if that is no Dict or Tuple.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from rlplug.contracts.spaces import Spaces

Parts = Mapping[tuple[Any, ...], Tensor]


def torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def join_parts(spaces: Spaces, parts: Parts) -> dict[str, Tensor]:
    """From a batch of each part to the arrays of `spaces.fields`, apart from any mask."""
    arrays, vectors, kind = {}, [], torch.float32 if spaces.origin is None else torch.float64
    for path, leaf in spaces.leaves:
        part = parts[path]
        flat, constant = part.reshape(len(part), prod(leaf.shape)), _on_device_of(part)
        if image := spaces.image_layout(path):
            pixels = flat.index_select(1, constant(image[1].ravel()))
            arrays[image[0]] = pixels.view(len(part), *image[1].shape)
        elif isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
            counts, starts = _counts(leaf), np.ravel(leaf.start)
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
        arrays[key] = part.reshape(len(part), *field.shape).to(torch_type(field.dtype))
    return arrays


def split_parts(spaces: Spaces, arrays: Mapping[str, Tensor]) -> dict[tuple[Any, ...], Tensor]:
    """From a batch of the arrays to each part, in its own shape and type."""
    parts, start = {}, 0
    for (path, leaf), key in zip(spaces.leaves, spaces.paths, strict=True):
        if image := spaces.image_layout(path):
            flat = arrays[image[0]].flatten(1)
            part = flat.index_select(1, _on_device_of(flat)(image[1].ravel().argsort()))
        else:
            span = slice(start, start := start + gym.flatdim(leaf))
            part = (
                arrays[key] if key in spaces.parts else _unflatten(spaces, leaf, arrays["observation"], span)
            )
        parts[path] = part.reshape(len(part), *leaf.shape)
    return parts


def decode_actions(spaces: Spaces, actions: Tensor) -> Tensor:
    """From the policy's actions to the environment's."""
    space: Any = spaces.action_space
    actions, constant = actions.reshape(len(actions), *space.shape), _on_device_of(actions)
    if spaces.action_kind != "continuous":
        return actions + constant(_first_choice(space))
    bounds = spaces.action_middle, spaces.action_radius, space.low, space.high
    middle, radius, low, high = (constant(it).float() for it in bounds)
    actions = (middle + radius * actions).maximum(low).minimum(high)
    return actions if space.dtype.kind == "f" else actions.round().long()


def encode_actions(spaces: Spaces, actions: Tensor) -> Tensor:
    """From the environment's actions to the policy's."""
    space: Any = spaces.action_space
    actions, constant = actions.reshape(len(actions), *space.shape), _on_device_of(actions)
    if spaces.action_kind == "continuous":
        radius = np.where(spaces.action_radius > 0, spaces.action_radius, 1)
        actions = ((actions - constant(spaces.action_middle)) / constant(radius)).float()
    else:
        actions = actions.long() - constant(_first_choice(space))
    return actions.reshape(len(actions), *spaces.action.shape)


def _unflatten(spaces: Spaces, leaf: Any, vectors: Tensor, span: slice) -> Tensor:
    flat, constant = vectors[:, span], _on_device_of(vectors)
    if isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
        choices = torch.stack([it.argmax(1) for it in flat.split(_counts(leaf).tolist(), 1)], 1)
        return choices + constant(np.ravel(leaf.start).astype(np.int64))
    return (flat if spaces.origin is None else flat + constant(spaces.origin[span])).to(
        torch_type(leaf.dtype)
    )


def _counts(leaf: Any) -> Any:
    return np.ravel(leaf.n if isinstance(leaf, gym.Discrete) else leaf.nvec)


def _first_choice(space: Any) -> Any:
    return np.asarray(0 if isinstance(space, gym.MultiBinary) else space.start, np.int64)


def _on_device_of(tensor: Tensor) -> Any:
    return lambda array: torch.tensor(array, device=tensor.device)
