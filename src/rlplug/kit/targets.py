"""Target networks that trail their source."""

import torch
from torchrl.objectives import LossModule


class Follower:
    """Polyak averaging for the named networks of a TorchRL loss, in one operation. Buffers are copied.

    It stands in for TorchRL's `SoftUpdate`, which spends longer on its keys than on a small network.
    """

    def __init__(self, loss: LossModule, *names: str) -> None:
        self._targets, self._sources = list[torch.Tensor](), list[torch.Tensor]()
        self._buffers = []
        for name in names:
            loss._has_update_associated[name] = True
            targets = getattr(loss, f"target_{name}_params")
            for key, source in getattr(loss, f"{name}_params").items(True, True):
                if source.requires_grad:
                    self._targets.append(targets[key])
                    self._sources.append(source)
                else:
                    self._buffers.append((targets[key], source))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Moves each target this share of the way to its source."""
        torch._foreach_lerp_(self._targets, self._sources, rate)
        torch.autograd.graph.increment_version(self._targets)  # CUDA's kernel leaves that out
        for target, source in self._buffers:
            target.copy_(source)
