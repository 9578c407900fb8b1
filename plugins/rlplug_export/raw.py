"""An agent's own function, between raw observations and raw actions."""

import re
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from rlplug import Agent, join_parts, split_actions


class RawPolicy:
    """From a tensor for each leaf of the observation, any mask and the memory, to the outputs."""

    def __init__(self, agent: Agent) -> None:
        self.spaces = spaces = agent.spaces
        self.function, self.memory = agent.as_function()
        unread = agent.acting_spaces.optional or set()
        self.leaves = [it for it in spaces.leaves if it[0] not in unread]
        self.has_value = all(
            path in (agent.valuing_spaces.optional or ()) for path, _ in spaces.leaves if path in unread
        )
        self.inputs = [
            key if path else "observation" for key, path in spaces.paths.items() if path not in unread
        ]
        self.inputs += ["action_mask"] * spaces.masked + ["memory"] * bool(self.memory)
        self.outputs = [
            re.sub(r"\W", "_", "_".join(map(str, ["action", *it[0]]))) for it in spaces.actions.parts
        ]
        self.outputs += ["value"] * self.has_value + ["next_memory"] * bool(self.memory)

    def tensors(self, observation: Any, mask: Any, memory: Tensor | None = None) -> list[Tensor]:
        """The inputs for one observation."""
        inputs = []
        parts = self.spaces.gather(lambda path: [reduce(getitem, path, observation)])
        for path, leaf in self.leaves:
            kind: Any = leaf.dtype if isinstance(leaf, gym.Box) else np.int64
            if leaf.dtype.kind == "f":
                kind = np.float32 if self.spaces.origin is None else np.float64
            inputs.append(torch.tensor(np.asarray(parts[path], kind)))
        inputs += [torch.tensor(self.spaces.encode_mask(mask))[None]] if self.spaces.masked else []
        if self.memory:
            inputs.append(
                torch.cat([it.reshape(1, -1) for it in self.memory.values()], 1) if memory is None else memory
            )
        return inputs

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spaces, given = self.spaces, dict(zip(self.inputs, inputs, strict=True))
        leaves = dict(zip((path for path, _ in self.leaves), inputs, strict=False))
        for path, leaf in spaces.leaves:
            if path not in leaves:
                blank = torch.tensor(np.zeros(leaf.shape, leaf.dtype) + getattr(leaf, "start", 0))
                leaves[path] = blank.expand(len(inputs[0]), *leaf.shape)
        arrays = join_parts(spaces, leaves)
        arrays |= {"action_mask": given["action_mask"]} if spaces.masked else {}
        if self.memory:
            parts = given["memory"].split([it.numel() for it in self.memory.values()], 1)
            arrays |= {
                key: part.view(-1, *it.shape[1:])
                for (key, it), part in zip(self.memory.items(), parts, strict=True)
            }
        results = self.function(arrays)
        outputs = (*split_actions(spaces, results["action"]).values(), *[results["value"]] * self.has_value)
        return (
            (
                *outputs,
                torch.cat([results[key].reshape(-1, it.numel()) for key, it in self.memory.items()], 1),
            )
            if self.memory
            else outputs
        )
