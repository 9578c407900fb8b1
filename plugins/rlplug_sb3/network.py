"""Stable-Baselines3's features extractors, and the layers after them."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor, nn

from rlplug import Network, Spaces, UserError, find_named
from rlplug_sb3 import Sb3Settings


def is_image(leaf: Any) -> bool:
    """As Stable-Baselines3 sees it, at any size."""
    is_bytes = isinstance(leaf, gym.Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3
    return is_bytes and not leaf.low.any() and bool((leaf.high == 255).all())


def channels_first(leaf: Any) -> tuple[int, ...]:
    return leaf.shape if np.argmin(leaf.shape) == 0 else (leaf.shape[2], *leaf.shape[:2])


class NatureCnn(nn.Module):
    traceable = True

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        sizes = (shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
        self.cnn = nn.Sequential(*(it for own in sizes for it in (nn.Conv2d(*own), nn.ReLU())), nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(self.cnn(torch.zeros(1, *shape)).shape[1], features), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.cnn(images))


class Sb3Network(Network):
    traceable = True
    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: Sb3Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.settings, self._spaces = settings, spaces.changed()
        self._leaves = {
            ".".join(map(str, path)) or "observation": (path, leaf) for path, leaf in self._spaces.leaves
        }
        self._width = self._spaces.observations["observation"].shape[0] if self._spaces.spans else 0
        self.register_buffer("mean", torch.zeros(self._width))
        self.register_buffer("deviation", torch.ones(self._width))
        self.extractors, self.extractor = nn.ModuleDict(), self._own_extractor()
        for name, (path, leaf) in self._leaves.items():
            if self._spaces.image_key(path) and not is_image(leaf):
                raise UserError(
                    f"Stable-Baselines3 takes {leaf} for no image, and rlplug does", "network.name"
                )
            if is_image(leaf) and settings.cnn_features and self.extractor is None:
                self.extractors[name.replace(".", "_")] = NatureCnn(
                    channels_first(leaf), settings.cnn_features
                )
        example = {key: torch.zeros(2, *it.shape) for key, it in spaces.observations.items()}
        with torch.no_grad():
            sizes = [
                self._features({key: it.movedim(-1, 1) for key, it in example.items()}).shape[1],
                *settings.hidden,
            ]
        activation = getattr(nn.modules.activation, settings.activation, None)
        if not isinstance(activation, type):
            raise UserError("is no class in torch.nn.modules.activation", "network.activation")
        self.layers = nn.Sequential(
            *(it for own in pairwise(sizes) for it in (nn.Linear(*own), activation()))
        )
        self.size = sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.layers(self._features(observations))

    def _features(self, observations: dict[str, Tensor]) -> Tensor:
        parts = {name: self._part(name, observations) for name in self._leaves}
        if self.extractor is not None:
            features = [self.extractor(parts["observation"] if self._spaces.leaves[0][0] == () else parts)]
        else:
            cnns = (dict(self.extractors.items()).get(name.replace(".", "_")) for name in parts)
            features = [
                it.flatten(1) if cnn is None else cnn(it)
                for cnn, it in zip(cnns, parts.values(), strict=True)
            ]
        if "observation" in observations and observations["observation"].shape[1] > self._width:
            features.append(observations["observation"][:, self._width :])  # a critic's action
        return torch.cat(features, 1)

    def _part(self, name: str, observations: dict[str, Tensor]) -> Tensor:
        (path, leaf), settings = self._leaves[name], self.settings
        if key := self._spaces.image_key(path):
            return observations[key] if settings.scales_images else 255 * observations[key]
        part = observations["observation"][:, span := self._spaces.spans[path]]
        if name in settings.standardised:
            part = ((part - self.mean[span]) / self.deviation[span]).clamp(-settings.clip, settings.clip)
        part = part.reshape(-1, *leaf.shape) if isinstance(leaf, gym.Box | gym.MultiBinary) else part
        if is_image(leaf):
            part = (part if channels_first(leaf) == leaf.shape else part.movedim(-1, 1)) / (
                255 if settings.scales_images else 1
            )
        return part

    def _own_extractor(self) -> nn.Module | None:
        if not self.settings.extractor:
            return None
        seen = {
            name: gym.Box(0, 255, channels_first(it), np.uint8) if is_image(it) else it
            for name, (_, it) in self._leaves.items()
        }
        space = seen["observation"] if self._spaces.leaves[0][0] == () else gym.Dict(list(seen.items()))
        return find_named(self.settings.extractor, "torch.nn:Module", "network.extractor")(space)
