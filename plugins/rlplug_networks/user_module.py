"""A user's plain `nn.Module` as a network."""

import inspect
from math import prod
from typing import Any

import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from rlplug import Network, Spaces, UserError, find_named, parts_by_name
from rlplug_networks import ModuleSettings
from rlplug_networks.networks import dense

KEY = "network.module"
SIZE_NAMES = ("in_features", "input_size", "input_dim", "obs_dim", "obs_size", "n_inputs")


class UserModule(Network):
    """It gives the module the first of these forms that it can take: the parts as arguments, the
    observation as it is structured, or else one vector."""

    traceable = also_reads_parts = True

    def __init__(self, settings: ModuleSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self._spaces, leaves = spaces.changed(), spaces.leaves
        self._width = self._spaces.observations["observation"].shape[0] if self._spaces.spans else 0
        self._indices = {
            ".".join(map(str, path)) or "observation"
            for path, it in leaves
            if isinstance(it, Discrete | MultiDiscrete)
        }
        self.module = _build(settings, self._spaces, self._width)
        self._form, self.size = self._try_forms()
        self.head = None
        if len(leaves) > len(self._spaces.leaves):  # the last is an action
            sizes = [self.size + spaces.action.shape[0], *settings.action_hidden]
            self.head, self.size = dense(sizes, nn.ReLU, is_orthogonal=False), sizes[-1]

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        features = self._run(self._form, observations)
        if self.head is None:
            return features
        return self.head(torch.cat([features, observations["observation"][:, self._width :]], 1))

    def _run(self, form: str, observations: dict[str, Tensor]) -> Tensor:
        if form == "vector":
            features = self.module(observations["observation"][:, : self._width])
        else:
            parts = parts_by_name(self._spaces, observations)
            parts = {name: it.long() if name in self._indices else it.float() for name, it in parts.items()}
            if form == "arguments":
                features = self.module(**parts)
            else:
                features = self.module(parts if form == "dict" else next(iter(parts.values())))
        if not isinstance(features, Tensor) or features.ndim < 2:
            raise TypeError(
                f"it should return a tensor [batch, features], not {getattr(features, 'shape', features)}"
            )
        return features.flatten(1)

    def _try_forms(self) -> tuple[str, int]:
        spaces, errors = self._spaces, []
        device = torch.empty(0).device
        example = {key: torch.zeros(3, *it.shape) for key, it in spaces.observations.items()}
        example = {key: it.movedim(-1, 1) if it.ndim == 4 else it for key, it in example.items()}
        for key, field in spaces.parts.items():
            first = getattr(dict(spaces.leaves)[spaces.paths[key]], "start", 0)
            example[key] = torch.zeros(3, *field.shape) + torch.as_tensor(first, device=device)
        names = parts_by_name(spaces, example).keys()
        forms = ["arguments"] * (names <= inspect.signature(self.module.forward).parameters.keys())
        forms += ["dict"] * bool(spaces.leaves[0][0]) + ["tensor"] * (len(names) == 1)
        is_flat = not (spaces.has_images or spaces.sets or spaces.is_compact)
        modes = {module: module.training for module in self.module.modules()}
        for form in [*forms, *["vector"] * is_flat]:
            try:
                self.module.eval()  # so that no running statistics take in the zeros
                with torch.no_grad():
                    return form, self._run(form, example).shape[1]
            except Exception as error:
                errors.append(error)
            finally:
                for module, mode in modes.items():
                    module.training = mode
        shapes = {name: ("batch", *it.shape[1:]) for name, it in parts_by_name(spaces, example).items()}
        raise UserError(f"fails on {shapes}: {type(errors[0]).__name__}: {errors[0]}", KEY) from errors[0]


def _build(settings: ModuleSettings, spaces: Spaces, width: int) -> nn.Module:
    """The constructor gets those of these arguments that it has and the recipe leaves out."""
    maker = find_named(settings.module, "torch.nn:Module", KEY)
    size = width + sum(prod(it.shape) for it in spaces.observations.values() if it.is_image)
    offered: dict[str, Any] = dict.fromkeys(SIZE_NAMES, size)
    offered |= {"observation_space": spaces.observation_space, "action_space": spaces.action_space}
    module = maker(**{name: value for name, value in offered.items() if maker.takes(name)})
    if not isinstance(module, nn.Module):
        raise UserError(f"should make a torch.nn.Module, not {module!r}", KEY)
    return module
