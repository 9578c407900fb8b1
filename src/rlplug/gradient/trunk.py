"""What a network plugin provides, and the trunk that the host makes of it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from typing import Any

import torch
from gymnasium.spaces import Box, flatdim
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlplug.contracts.network import Network, reads_parts
from rlplug.contracts.spaces import Field
from rlplug.gradient.normalizer import Normalizer, PixelScale
from rlplug.gradient.recording.eligibility import PlainIfNeeded, first_undeclared
from rlplug.gradient.recording.plain_call import call_plainly
from rlplug.gradient.recording.recorder import active
from rlplug.kit.modes import is_trained_agent
from rlplug.recipe.setup import Setup

MODAL = (
    nn.modules.dropout._DropoutNd,
    nn.modules.batchnorm._NormBase,
    nn.utils.parametrize.ParametrizationList,
)
"""Layers whose results in learning are not those that they gave in acting."""


class _RecalledReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, before: Tensor, after: Tensor) -> Tensor:
        context.save_for_backward(after)
        return after.view_as(after)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(gradient, context.saved_tensors[0], 0), None


class KeptReLU(nn.Module):
    """A ReLU whose output, kept from acting, can stand in for the costly layer before it in learning.

    The layer's result is then unused, so a traced graph leaves it out and keeps only its backward pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Tensor] | None = None
        self.recalled: Tensor | None = None

    def forward(self, before: Tensor) -> Tensor:
        # Kept with channels last, which is how convolutions lay out their results.
        if self.recalled is not None:
            return _RecalledReLU.apply(before, self.recalled.movedim(-1, 1))
        after = before.relu_()
        if self.kept is not None:
            self.kept.append(after.movedim(1, -1))
        return after


class Preprocessor(TensorDictModuleBase):
    """Replaces observations with floats: images scaled to [0, 1], and all standardised under `normalize`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.in_keys = self.out_keys = list(setup.spaces.observations)
        normalizes = setup.recipe.network is not None and setup.recipe.network.settings.normalize
        self.scales = nn.ModuleDict()
        for key, field in setup.spaces.observations.items():
            self.scales[key] = PixelScale(setup.spaces.pixel_ranges.get(key))
            if normalizes:
                self.add_module(key, Normalizer(key, field, self.scales[key].forward))

    def prepare(self, key: str, observation: Tensor) -> Tensor:
        if observation.dtype == torch.uint8:
            observation = self.scales[key](observation)
        normalizer = self._modules.get(key)
        return observation if normalizer is None else normalizer(observation)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Those under "next" too."""
        for part in (data, *([data["next"]] if ("next", self.in_keys[0]) in data.keys(True) else [])):
            part.update({key: self.prepare(key, part[key]) for key in self.in_keys})
        return data


class Trunk(TensorDictModuleBase, PlainIfNeeded):
    """The recipe's network as a TensorDict module that writes feature vectors under `name`.

    It scales images to [0, 1], applies `normalize`, and runs the `lstm`: over the last dimension of a
    batch [environments, time], or for one step. `keep_activations` is only for an algorithm that learns
    from each batch once, with the weights that it acted with.

    `reads_action` appends a continuous "action" to the observation's vector. `preprocessed` leaves the
    observations to a `Preprocessor` before it, whose statistics several trunks and their targets can share.
    """

    def __init__(
        self,
        setup: Setup,
        name: str = "features",
        *,
        keep_activations: bool = False,
        reads_action: bool = False,
        preprocessed: bool = False,
    ) -> None:
        super().__init__()
        choice, spaces = setup.recipe.network, copy(setup.spaces)
        assert choice is not None, "the algorithm's record needs `network` among its defaults"
        self.name, self.reads_action = name, reads_action
        self.observation_keys, self._spaces = list(spaces.observations), setup.spaces
        self._reads_parts = reads_parts(choice.load())
        if reads_action:
            spaces.leaves = [*spaces.leaves, (("action",), Box(-1, 1, spaces.action.shape))]
            size = spaces.action.shape[0] + spaces.observations.get("observation", Field((0,), None)).shape[0]
            spaces.observations = spaces.observations | {"observation": Field((size,), spaces.action.dtype)}
        self.network: Network = choice.load()(choice.settings, spaces)
        self.normalizers = None if preprocessed else Preprocessor(setup)
        self._is_mixed = setup.recipe.trainer.precision == "bf16-mixed"
        self.lstm = nn.LSTMCell(self.network.size, choice.settings.lstm) if choice.settings.lstm else None
        self.size: int = choice.settings.lstm or self.network.size
        layers = list(self.network.modules())
        keep_activations &= self.plain_child() is None and not any(isinstance(it, MODAL) for it in layers)
        relus = [layer for layer in layers if isinstance(layer, KeptReLU) and keep_activations]
        self._relus = {f"{name}_kept_{index}": relu for index, relu in enumerate(relus)}
        self.kept_keys = list(self._relus)
        self._memory_key = f"{name}_memory"
        self.in_keys = (
            self.observation_keys + list(spaces.parts) * self._reads_parts + ["action"] * reads_action
        )
        self.in_keys += ["is_init", self._memory_key] if self.lstm else []
        self.out_keys = [name, *self._relus] + ([("next", self._memory_key)] if self.lstm else [])

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        def flat(key: str) -> Tensor:
            return data[key].flatten(0, data.ndim - 1)

        observations = {key: self._prepare(key, flat(key)) for key in self.observation_keys}
        if self._reads_parts:
            observations = self._by_name(observations, flat)
        elif self.reads_action:
            vector = [observations["observation"]] if "observation" in observations else []
            observations["observation"] = torch.cat([*vector, flat("action")], -1)
        for key, relu in self._relus.items():
            relu.kept, relu.recalled = [], flat(key) if key in data and torch.is_grad_enabled() else None
        features = self._features(observations).unflatten(0, data.shape)
        for key, relu in self._relus.items():
            if relu.kept:
                data[key] = relu.kept[0].unflatten(0, data.shape)
            relu.kept = relu.recalled = None
        data[self.name] = features if self.lstm is None else self._remember(self.lstm, features, data)
        return data

    def plain_child(self) -> nn.Module | None:
        return self.network if first_undeclared([self.network]) else None

    def _features(self, observations: dict[str, Tensor]) -> Tensor:
        inputs, is_low = list(observations.values()), self._is_mixed and not is_trained_agent()
        keys, device = list(observations), inputs[0].device.type

        def run(tensors: Sequence[Tensor]) -> Tensor:
            with torch.autocast(device, torch.bfloat16, cache_enabled=False) if is_low else nullcontext():
                return self.network(dict(zip(keys, tensors, strict=True))).float()

        if (recorder := active.get()) is not None and id(self.network) in recorder.plain_modules:
            return call_plainly(recorder, self.network, recorder.plain_modules[id(self.network)], run, inputs)
        return run(inputs)

    def _by_name(self, joined: dict[str, Tensor], flat: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Images and floats are as in the joined view. Whole numbers are as the environment gave them."""
        spaces, parts, start = self._spaces, {}, 0
        for (path, leaf), key in zip(spaces.leaves, spaces.paths, strict=True):
            name = ".".join(map(str, path)) or "observation"
            if image := spaces.image_layout(path):
                parts[name] = joined[image[0]]
                continue
            floats = joined["observation"][:, start : (start := start + flatdim(leaf))]
            parts[name] = floats.reshape(len(floats), *leaf.shape) if leaf.dtype.kind == "f" else flat(key)
        return parts | ({"action": flat("action")} if self.reads_action else {})

    def _prepare(self, key: str, observation: Tensor) -> Tensor:
        if self.normalizers is not None:
            observation = self.normalizers.prepare(key, observation)
        return observation.movedim(-1, 1) if observation.ndim == 4 else observation

    def _remember(self, lstm: nn.LSTMCell, features: Tensor, data: TensorDictBase) -> Tensor:
        sequence = data if data.ndim == 2 else data.unsqueeze(1)
        features = features.reshape(*sequence.shape, -1)
        memory = sequence.get(self._memory_key, None)
        memory = features.new_zeros(len(features), 2 * self.size) if memory is None else memory[:, 0]
        hidden, cell = memory.chunk(2, -1)
        outputs, cells = [], []
        for inputs, going_on in zip(features.unbind(1), (~sequence["is_init"]).unbind(1), strict=True):
            hidden, cell = lstm(inputs, (hidden * going_on, cell * going_on))
            outputs.append(hidden)
            cells.append(cell)
        features = torch.stack(outputs, 1).reshape(*data.shape, -1)
        memories = torch.cat([features, torch.stack(cells, 1).view_as(features)], -1)
        # A copy, since the caller's "next" may be shared with a locked batch.
        data["next"] = data.get("next", data.empty()).copy().set(self._memory_key, memories)
        return features
