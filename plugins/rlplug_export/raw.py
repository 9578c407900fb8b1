"""An agent's own function, between raw observations and raw actions."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from rlplug import Agent, decode_actions, join_parts


class RawPolicy:
    """From a tensor for each leaf of the observation, any mask and the memory, to the outputs."""

    def __init__(self, agent: Agent) -> None:
        self.spaces = spaces = agent.spaces
        self.function, self.memory = agent.as_function()
        self.inputs = [key if path else "observation" for key, path in spaces.paths.items()]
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
                torch.cat([it.reshape(1, -1) for it in self.memory.values()], 1) if memory is None else memory
            )
        return inputs

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spaces, given = self.spaces, dict(zip(self.inputs, inputs, strict=True))
        arrays = join_parts(spaces, dict(zip(spaces.paths.values(), inputs, strict=False)))
        arrays |= {"action_mask": given["action_mask"]} if spaces.masked else {}
        if self.memory:
            parts = given["memory"].split([it.numel() for it in self.memory.values()], 1)
            arrays |= {
                key: part.view(-1, *it.shape[1:])
                for (key, it), part in zip(self.memory.items(), parts, strict=True)
            }
        results = self.function(arrays)
        outputs = decode_actions(spaces, results["action"]), results["value"]
        return (
            (
                *outputs,
                torch.cat([results[key].reshape(-1, it.numel()) for key, it in self.memory.items()], 1),
            )
            if self.memory
            else outputs
        )
