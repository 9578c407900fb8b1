"""From the arrays of a batch to the floats that networks read."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlplug.contracts.buffer import RelabelsGoals, goal_spans
from rlplug.contracts.spaces import Field
from rlplug.gradient.normalizer import Normalizer, PixelScale, SetNormalizer
from rlplug.recipe.setup import Setup


class Preprocessor(TensorDictModuleBase):
    """Replaces observations with floats: images scaled to [0, 1], and all standardised under `normalize`.

    The default of `normalize` is the recipe's.
    """

    def __init__(self, setup: Setup, normalize: bool | None = None) -> None:
        super().__init__()
        spaces, network, buffer = setup.spaces, setup.recipe.network, setup.recipe.buffer
        self.in_keys = self.out_keys = [*spaces.observations, *spaces.sets]
        normalizes = (network is not None and network.settings.normalize) if normalize is None else normalize
        goals = goal_spans(spaces) if buffer and isinstance(buffer.load(), RelabelsGoals) else None
        self.scales = nn.ModuleDict()
        for key, field in spaces.observations.items():
            self.scales[key] = PixelScale(spaces.pixel_ranges.get(key))
            if normalizes and not (field.is_image and normalizes == "vectors"):
                self.add_module(key, Normalizer(key, field, self.scales[key].forward, goals))
        for key in spaces.sets if normalizes else ():
            self.add_module(
                key, SetNormalizer(key, Field((spaces.parts[key].shape[1] - 1,), None), Tensor.float)
            )

    def prepare(self, key: str, observation: Tensor) -> Tensor:
        if observation.dtype == torch.uint8 and key in self.scales:
            observation = self.scales[key](observation)
        normalizer = self._modules.get(key)
        return observation if normalizer is None else normalizer(observation)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Those under "next" too."""
        for part in (data, *([data["next"]] if ("next", self.in_keys[0]) in data.keys(True) else [])):
            part.update({key: self.prepare(key, part[key]) for key in self.in_keys})
        return data
