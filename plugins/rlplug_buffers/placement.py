"""Where a buffer's observations go, and whether they fit there."""

import shutil
import tempfile
from math import prod
from pathlib import Path

import numpy as np
import psutil
import torch

from rlplug import Setup, UserError, usable_memory
from rlplug_buffers import UniformSettings
from rlplug_buffers.columns import Allocate, observation_bytes


def allocator(settings: UniformSettings, device: str) -> Allocate:
    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if settings.storage != "disk":
            return torch.empty(shape, dtype=dtype, device=device if settings.storage == "device" else "cpu")
        with tempfile.TemporaryFile(
            dir=Path(settings.folder).expanduser()
        ) as file:  # the mapping keeps it alive
            mapped = np.memmap(file, np.uint8, "w+", shape=prod(shape) * dtype.itemsize)
        return torch.from_numpy(mapped).view(dtype).view(shape)

    return allocate


def require_room(settings: UniformSettings, setup: Setup, bookkeeping_bytes: int) -> int:
    """Gives the bytes of memory that this machine's buffers take when full.

    `bookkeeping_bytes` is what a transition takes besides its observations, always in memory.
    """
    spaces, copies = setup.spaces, setup.recipe.learners_per_node
    each = sum(
        observation_bytes(it.shape, it.is_image, spaces.frame_stack) for it in spaces.observations.values()
    )
    needs = {"memory": bookkeeping_bytes * copies}
    free = {"memory": min(psutil.virtual_memory().available, usable_memory())}
    if settings.storage == "disk":
        folder = Path(settings.folder).expanduser()
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder", "buffer.folder")
        needs["disk space"], free["disk space"] = each * copies, shutil.disk_usage(folder).free
    elif settings.storage == "device" and setup.recipe.trainer.accelerator == "cuda":
        needs["GPU memory"], free["GPU memory"] = each, torch.cuda.get_device_properties(0).total_memory
    else:
        needs["memory"] += each * copies
    for place, size in needs.items():
        if size * settings.capacity > free[place]:
            ways = [f"lower it to {int(0.9 * free[place] / size):,}"]
            ways += ["use fewer workers or ranks"] * (copies > 1)
            ways += [
                "point buffer.folder at a larger disk"
                if place == "disk space"
                else 'set buffer.storage = "disk"'
            ]
            raise UserError(
                f"{copies} x {settings.capacity:,} transitions need {size * settings.capacity / 1e9:,.1f} GB "
                f"of {place}, and {free[place] / 1e9:,.1f} GB are free. You can {', or '.join(ways)}.",
                "buffer.capacity",
            )
    return needs["memory"] * settings.capacity
