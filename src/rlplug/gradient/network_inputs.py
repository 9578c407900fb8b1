"""What a network is shown of a batch."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlplug.contracts.conversions import parts_by_name
from rlplug.contracts.network import needs_parts
from rlplug.contracts.space_parts import dotted_name
from rlplug.contracts.spaces import Field, Spaces
from rlplug.system.errors import UserError


class NetworkInputs:
    """Picks the parts that a network `reads`, in the form that its class asks for."""

    def __init__(self, whole: Spaces, reads: Sequence[str] | None, kind: Any, reads_action: bool) -> None:
        self._read = read = whole.only(reads)
        has_parts = needs_parts(kind)
        self._by_name, self._reads_action = has_parts and kind.reads_parts, reads_action
        if read.sets and not has_parts:
            raise UserError(
                f"cannot read the set {dotted_name(read.paths[read.sets[0]])!r}. Leave this key out.",
                "network.name",
            )
        keys = {path: key for key, path in whole.paths.items()}
        self._sources = {key: key for key in read.observations}
        """For each of the network's keys, that of the batch."""
        for path in read.paths.values():
            if key := read.image_key(path):
                self._sources[key] = whole.image_key(path) or key
        self._sources |= {key: keys[read.paths[key]] for key in read.parts if has_parts}
        self._images = [key for key, field in read.observations.items() if field.is_image]
        self._columns = None if read.spans == whole.spans else [whole.spans[path] for path in read.spans]
        self.keys = [*self._sources.values(), *["action"] * reads_action]
        self.spaces = spaces = copy(read)
        """What the network is built for. An action comes last in its vector."""
        if reads_action:
            size = spaces.observations.get("observation", Field((0,), None)).shape[0]
            spaces.leaves = [*spaces.leaves, (("action",), Box(-1, 1, spaces.action.shape))]
            spaces.observations = spaces.observations | {
                "observation": Field((size + spaces.action.shape[0],), spaces.action.dtype)
            }

    def pick(self, get: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """`get` gives the preprocessed rows under a key of the batch."""
        inputs = {key: get(source) for key, source in self._sources.items()}
        inputs |= {key: inputs[key].movedim(-1, 1) for key in self._images}
        if self._columns:
            inputs["observation"] = torch.cat([inputs["observation"][:, it] for it in self._columns], 1)
        if self._by_name:
            return parts_by_name(self._read, inputs) | (
                {"action": get("action")} if self._reads_action else {}
            )
        if self._reads_action:
            vector = [inputs["observation"]] if "observation" in inputs else []
            inputs["observation"] = torch.cat([*vector, get("action")], -1)
        return inputs
