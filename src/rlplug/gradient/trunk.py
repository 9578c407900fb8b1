"""The trunk that the host makes of a network plugin."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlplug.contracts.network import Memory, Network
from rlplug.gradient.kept_relu import KeptReLU
from rlplug.gradient.network_inputs import NetworkInputs
from rlplug.gradient.preprocessor import Preprocessor
from rlplug.gradient.recording.eligibility import PlainIfNeeded, first_undeclared
from rlplug.gradient.recording.plain_call import call_plainly
from rlplug.gradient.recording.recorder import active
from rlplug.kit.modes import is_trained_agent, wants_values
from rlplug.recipe.setup import Setup
from rlplug.system.errors import UserError

MODAL = (
    nn.modules.dropout._DropoutNd,
    nn.modules.batchnorm._NormBase,
    nn.utils.parametrize.ParametrizationList,
)
"""Layers whose results in learning are not those that they gave in acting."""


class Trunk(TensorDictModuleBase, PlainIfNeeded):
    """The recipe's network as a TensorDict module that writes feature vectors under `name`.

    It scales images to [0, 1], applies `normalize`, and runs the `memory`: over the last dimension of a
    batch [environments, time], or for one step. `keep_activations` is only for an algorithm that learns
    from each batch once, with the weights that it acted with.

    `is_critic` follows `[critic]`, and `reads_action` also appends a continuous "action" to the
    observation's vector. `preprocessed` leaves the observations to a `Preprocessor` before it, whose
    statistics several trunks and their targets can share.
    """

    def __init__(
        self,
        setup: Setup,
        name: str = "features",
        *,
        keep_activations: bool = False,
        is_critic: bool = False,
        reads_action: bool = False,
        preprocessed: bool = False,
        remembers: bool = True,
    ) -> None:
        super().__init__()
        recipe, self.name, self.is_critic = setup.recipe, name, is_critic or reads_action
        choice = (recipe.critic if self.is_critic else None) or recipe.network
        assert choice is not None, "the algorithm's record needs `network` among its defaults"
        try:
            self._inputs = NetworkInputs(setup.spaces, choice.settings.reads, choice.load(), reads_action)
            self.network: Network = choice.load()(choice.settings, self._inputs.spaces)
        except UserError as error:
            if choice is recipe.critic and error.key:
                error.key = error.key.replace("network.", "critic.")
            raise
        self.normalizers = None if preprocessed else Preprocessor(setup)
        self._is_mixed = recipe.trainer.precision == "bf16-mixed"
        self.size: int = self.network.size
        self._memory_name = None
        for memory in choice.inner if remembers else ():
            self._memory_name = memory.name.replace(".", "_")
            self.add_module(self._memory_name, layer := memory.load()(memory.settings, self.size))
            self.size = layer.size
        layers = list(self.network.modules())
        keep_activations &= self.plain_child() is None and not any(isinstance(it, MODAL) for it in layers)
        keep_activations &= not recipe.algorithm.inner  # an add-on may change the observations
        relus = [layer for layer in layers if isinstance(layer, KeptReLU) and keep_activations]
        self._relus = {f"{name}_kept_{index}": relu for index, relu in enumerate(relus)}
        self.kept_keys = list(self._relus)
        self._memory_key, self._after_key = f"{name}_memory", f"{name}_memory_after"
        self.in_keys = list(self._inputs.keys)
        self.out_keys: list[Any] = [name, *self._relus]
        if self.memory is not None:
            self.in_keys += ["is_init", self._memory_key]
            self.out_keys += [("next", self._memory_key)]
            if recipe.algorithm.load().replays == "transitions":
                self.in_keys += ["is_resumed", self._after_key]
                self.kept_keys += [self._after_key]

    @property
    def memory(self) -> Memory | None:
        return getattr(self, self._memory_name) if self._memory_name else None

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        def flat(key: str) -> Tensor:
            rows = data[key].flatten(0, data.ndim - 1)
            return rows if self.normalizers is None else self.normalizers.prepare(key, rows)

        if self.is_critic and self.memory is None and not wants_values():
            return data.set(
                self.name, data[self.in_keys[0]].new_zeros((*data.shape, self.size), dtype=torch.float32)
            )
        for key, relu in self._relus.items():
            relu.kept, relu.recalled = [], flat(key) if key in data and torch.is_grad_enabled() else None
        features = self._features(self._inputs.pick(flat)).unflatten(0, data.shape)
        for key, relu in self._relus.items():
            if relu.kept:
                data[key] = relu.kept[0].unflatten(0, data.shape)
            relu.kept = relu.recalled = None
        data[self.name] = features if self.memory is None else self._remember(self.memory, features, data)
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

    def _remember(self, memory: Memory, features: Tensor, data: TensorDictBase) -> Tensor:
        """Replayed next observations are not always consecutive. Where they jump, the stored state holds."""
        sequence = data if data.ndim == 2 else data.unsqueeze(1)
        is_replayed = "is_resumed" in sequence
        stored = sequence.get(self._after_key if is_replayed else self._memory_key, None)
        state = features.new_zeros(len(sequence), memory.state_size) if stored is None else stored[:, 0]
        goes_on = (~sequence["is_resumed" if is_replayed else "is_init"]).unbind(1)
        outputs, states = [], []
        for t, inputs in enumerate(features.reshape(*sequence.shape, -1).unbind(1)):
            state = state.where(goes_on[t], stored[:, t]) if is_replayed else state * goes_on[t]
            output, state = memory(inputs, state)
            outputs.append(output)
            states.append(state)
        after = torch.stack(states, 1).reshape(*data.shape, -1)
        # A copy, since the caller's "next" may be shared with a locked batch.
        data["next"] = data.get("next", data.empty()).copy().set(self._memory_key, after)
        if data.ndim == 1 and self._after_key in self.kept_keys:
            data[self._after_key] = after
        return torch.stack(outputs, 1).reshape(*data.shape, -1)


def shares_trunk(setup: Setup) -> bool:
    """For an algorithm with the key `shared_trunk`: whether its actor and critic have one network."""
    asked, recipe = setup.settings.shared_trunk, setup.recipe
    if asked and recipe.critic:
        raise UserError("leaves the critic no network of its own for [critic]", "algorithm.shared_trunk")
    reads = recipe.network.settings.reads if recipe.network else None
    return bool(setup.spaces.only(reads).has_images and not recipe.critic if asked is None else asked)
