"""Random shifts, with the edges repeated into the space that they leave."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlplug import Addon, Setup, UserError
from rlplug_addons import ShiftSettings


class RandomShift(Addon):
    traceable = True

    def __init__(self, settings: ShiftSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._keys = [key for key, field in setup.spaces.observations.items() if field.is_image]
        if not self._keys:
            raise UserError("random-shift needs images, and the observation has none", "algorithm.addons")

    def transform(self, batch: TensorDictBase) -> TensorDictBase:
        keys = [key for name in self._keys for key in (name, ("next", name)) if key in batch.keys(True)]
        return batch.update({key: self._shifted(batch[key]) for key in keys})

    def _shifted(self, images: Tensor) -> Tensor:
        *_, height, width, channels = images.shape
        count, reach, device = images.shape[:-3].numel(), self.settings.pixels, images.device
        down, right = torch.randint(-reach, reach + 1, (2, count, 1), device=device)
        rows = (torch.arange(height, device=device) + down).clamp(0, height - 1)
        rows = rows + height * torch.arange(count, device=device)[:, None]
        columns = (torch.arange(width, device=device) + right).clamp(0, width - 1)
        pixels = (width * rows[:, :, None] + columns[:, None]).flatten()
        return images.reshape(-1, channels).index_select(0, pixels).view_as(images)
