"""An encoder for each part of an observation that has a structure, and dense layers on all their results."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlplug import Network, Spaces, is_large_discrete
from rlplug.kit import orthogonal
from rlplug_networks import PartsSettings, is_grid
from rlplug_networks.networks import dense, tower

CLASSES = 16
IMAGE_FEATURES = 256


class Grid(nn.Module):
    """Small whole numbers may stand for kinds of thing, so each cell has them one-hot beside their size."""

    traceable = True
    classes: Tensor

    def __init__(self, leaf: Any, width: int) -> None:
        super().__init__()
        self.shape = (*leaf.shape, 1)[:3]
        # The odd side, or else the shorter end, is the channels.
        first, middle, last = self.shape
        self.channel_axis = 1 if first != middle and (middle == last or first < last) else 3
        channels = self.shape[self.channel_axis - 1]
        low = np.min(getattr(leaf, "low", getattr(leaf, "start", 0)))
        high = np.max(getattr(leaf, "high", low + getattr(leaf, "nvec", 2) - 1))
        spread = 0 if leaf.dtype.kind == "f" else int(high) - int(low)
        self.is_categorical, self.is_one_hot = 1 < spread < 256, hasattr(leaf, "nvec")
        count = min(spread + 1, CLASSES) if self.is_categorical else 0
        self.register_buffer(
            "classes", torch.arange(count).float() + (float(low) if count else 0), persistent=False
        )
        self.cells = orthogonal(nn.Linear(channels * (count + (not self.is_one_hot or not count)), width))
        self.neighbours = orthogonal(nn.Conv2d(width, width, 3, 1 + (prod(self.shape) > 256 * channels)))
        self.neighbours.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        sides = [side for axis, side in enumerate(self.shape, 1) if axis != self.channel_axis]
        self.size = width + width * prod((side - 3) // self.neighbours.stride[0] + 1 for side in sides)

    def forward(self, floats: Tensor, given: Tensor | None) -> Tensor:
        def by_cell(part: Tensor) -> Tensor:
            return part.reshape(-1, *self.shape).movedim(self.channel_axis, 3)

        inputs = []
        if given is not None and self.is_categorical:
            inputs.append((by_cell(given).float()[..., None] == self.classes).flatten(3).float())
        if not (self.is_one_hot and inputs):
            inputs.append(by_cell(given.float() if given is not None and self.is_one_hot else floats))
        cells = self.cells(torch.cat(inputs, -1)).relu()
        patches = self.neighbours(cells.movedim(-1, 1)).relu().movedim(1, -1)
        # What is there at all is learned sooner than what is where.
        return torch.cat([patches.flatten(1), cells.flatten(1, 2).max(1).values], 1)


class Pool(nn.Module):
    """The mean and the largest of what each element of a set makes of itself and of the plain numbers."""

    traceable = True

    def __init__(self, features: int, context: int, units: int) -> None:
        super().__init__()
        self.first, self.second = orthogonal(nn.Linear(features, units)), orthogonal(nn.Linear(units, units))
        self.context = orthogonal(nn.Linear(context, units, bias=False), 0.5)
        self.size = 2 * units

    def forward(self, padded: Tensor, context: Tensor) -> Tensor:
        is_there = padded[..., :1]
        elements = (self.first(padded[..., 1:]) + self.context(context)[:, None]).relu()
        elements = self.second(elements).relu() * is_there
        return torch.cat([elements.sum(1) / is_there.sum(1).clamp_min(1), elements.max(1).values], 1)


class Parts(Network):
    traceable = also_reads_parts = True

    def __init__(self, settings: PartsSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        leaves, width = dict(spaces.leaves), settings.width
        self.images, self.grids, self.embeddings, self.pools = (nn.ModuleDict() for _ in range(4))
        self._spans, self._starts, size = {}, {}, 0
        for key, path in spaces.paths.items():
            if image := spaces.image_key(path):
                layers, shape = tower(spaces.observations[image].shape, settings.convolutions)
                self.images[image] = layers.extend(
                    [nn.Flatten(), dense([prod(shape), IMAGE_FEATURES], nn.ReLU)]
                )  # type: ignore[operator]
                size += IMAGE_FEATURES
            elif is_grid(leaves[path]):
                self.grids[key], self._spans[key] = (grid := Grid(leaves[path], width)), spaces.spans[path]
                size += grid.size
            elif is_large_discrete(leaves[path]):
                self.embeddings[key], self._spans[key] = (
                    nn.Embedding(leaves[path].n, width),
                    spaces.spans[path],
                )
                nn.init.normal_(self.embeddings[key].weight, std=0.1)  # type: ignore[arg-type]
                self._starts[key], size = int(leaves[path].start), size + width
        total = spaces.observations["observation"].shape[0] if "observation" in spaces.observations else 0
        edges = [0, *(end for span in self._spans.values() for end in (span.start, span.stop)), total]
        self._plain = [slice(*it) for it in zip(edges[::2], edges[1::2], strict=True) if it[0] < it[1]]
        plain = sum(it.stop - it.start for it in self._plain)
        for key in spaces.sets:
            self.pools[key] = pool = Pool(spaces.parts[key].shape[1] - 1, plain, 2 * width)
            size += pool.size
        sizes = [size + plain, *settings.hidden]
        activation = nn.Tanh if settings.activation == "tanh" else partial(nn.ReLU, inplace=True)
        self.layers = dense(sizes, activation, is_orthogonal=settings.init == "orthogonal")
        self.size = sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        vector = observations.get("observation")
        features = [] if vector is None else [vector[:, span] for span in self._plain]
        if self.pools:
            context = torch.cat(features, 1)
            features += [pool(observations[key], context) for key, pool in self.pools.items()]
        features += [layers(observations[key]) for key, layers in self.images.items()]
        for key, grid in self.grids.items():
            features.append(grid(observations["observation"][:, self._spans[key]], observations.get(key)))
        for key, table in self.embeddings.items():
            features.append(table((observations[key].long() - self._starts[key]).clamp_min(0)))
        return self.layers(torch.cat(features, 1))
