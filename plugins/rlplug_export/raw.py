"""`Spaces.encode` and `Spaces.decode` in torch operations, around an agent's own function."""

import re
from math import prod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from rlplug import Agent, Spaces


class RawPolicy:
    """From a tensor for each leaf of the observation, any mask and the memory, to the outputs."""

    def __init__(self, agent: Agent) -> None:
        self.spaces = spaces = agent.spaces
        self.function, self.memory = agent.as_function()
        names = [re.sub(r"\W", "_", "_".join(map(str, ["observation", *path]))) for path, _ in spaces.leaves]
        self.inputs = [name if names.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(names)]
        self.inputs += ["action_mask"] * spaces.masked + ["memory"] * bool(self.memory)
        self.outputs = ["action", "value"] + ["next_memory"] * bool(self.memory)

    def tensors(self, observation: Any, mask: Any, memory: Tensor | None = None) -> list[Tensor]:
        """The inputs for one observation."""
        inputs = []
        for path, leaf in self.spaces.leaves:
            part = observation
            for key in path:
                part = part[key]
            kind: Any = leaf.dtype if isinstance(leaf, gym.Box) else np.int64
            if leaf.dtype.kind == "f":
                kind = np.float32 if self.spaces.origin is None else np.float64
            inputs.append(torch.tensor(np.asarray(part, kind))[None])
        inputs += [torch.tensor(self.spaces.encode_mask(mask))[None]] if self.spaces.masked else []
        if self.memory:
            inputs.append(
                torch.cat([it.flatten(1) for it in self.memory.values()], 1) if memory is None else memory
            )
        return inputs

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spaces, given = self.spaces, dict(zip(self.inputs, inputs, strict=True))
        arrays = _encode(spaces, inputs) | ({"action_mask": given["action_mask"]} if spaces.masked else {})
        if self.memory:
            parts = given["memory"].split([it.numel() for it in self.memory.values()], 1)
            arrays |= {
                key: part.view(-1, *it.shape[1:])
                for (key, it), part in zip(self.memory.items(), parts, strict=True)
            }
        results = self.function(arrays)
        outputs = _decode(spaces, results["action"]), results["value"]
        return (
            (*outputs, torch.cat([results[key].flatten(1) for key in self.memory], 1))
            if self.memory
            else outputs
        )


def _encode(spaces: Spaces, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
    arrays, vectors, kind = {}, [], torch.float32 if spaces.origin is None else torch.float64
    for (path, leaf), raw in zip(spaces.leaves, inputs, strict=False):
        flat = raw.reshape(len(raw), prod(raw.shape[1:]))
        if image := spaces.image_layout(path):
            arrays[image[0]] = flat.index_select(1, torch.tensor(image[1].ravel())).view(
                len(raw), *image[1].shape
            )
        elif isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
            counts, starts = np.ravel(getattr(leaf, "nvec", getattr(leaf, "n", 0))), np.ravel(leaf.start)
            choices = np.concatenate(
                [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]
            )
            parts = flat.index_select(1, torch.tensor(np.arange(len(counts)).repeat(counts)))
            vectors.append((parts == torch.tensor(choices)).to(kind))
        else:
            vectors.append(flat.to(kind))
    if vectors:
        joined = torch.cat(vectors, 1)
        arrays["observation"] = (
            joined if spaces.origin is None else (joined - torch.tensor(spaces.origin)).float()
        )
    return arrays


def _decode(spaces: Spaces, action: Tensor) -> Tensor:
    space: Any = spaces.action_space
    action = action.reshape(len(action), *space.shape)
    if spaces.action_kind != "continuous":
        return action + torch.tensor(np.asarray(getattr(space, "start", 0), np.int64))
    middle, radius, low, high = (
        torch.tensor(it, dtype=torch.float32)
        for it in (spaces.action_middle, spaces.action_radius, space.low, space.high)
    )
    action = (middle + radius * action).maximum(low).minimum(high)
    return action if space.dtype.kind == "f" else action.round().long()
