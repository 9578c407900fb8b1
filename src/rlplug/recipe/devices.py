"""Chooses the device that a job trains on, or that a saved agent plays on."""

import warnings

import numpy as np
import torch

from rlplug.contracts.spaces import Spaces
from rlplug.recipe.model import Recipe
from rlplug.system.console import notice
from rlplug.system.errors import UserError
from rlplug.system.launchers import launcher, local_rank


def present_gpus() -> tuple[str, int]:
    """Their kind and their count. That they are there does not mean that this torch can use them."""
    if torch.backends.mps.is_available():
        return "mps", 1
    return "cuda", torch.cuda.device_count()


def obstacle(device: str, spaces: Spaces) -> str | None:
    """Why a GPU cannot be used. Only running a kernel shows an old driver, or a card that the build lacks."""
    kind, count = present_gpus()
    if not count or not device.startswith(kind):
        return "torch finds no such device on this machine"
    if kind == "mps" and any(it.dtype == np.float64 for it in spaces.fields.values()):
        return "Apple's GPU cannot hold the float64 parts of these observations"
    try:
        with warnings.catch_warnings(action="ignore"):  # the error says the same
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return f"torch {torch.__version__} cannot use {device}: {str(error).strip().splitlines()[0]}"
    return None


def choose_accelerator(recipe: Recipe, spaces: Spaces, why_large: str | None) -> str:
    """`why_large` says why the network would gain from a GPU, if it would."""
    trainer, (gpu, count) = recipe.trainer, present_gpus()
    wanted: str = gpu if trainer.accelerator in ("auto", "gpu") else trainer.accelerator
    indices = range(trainer.devices) if isinstance(trainer.devices, int) else trainer.devices
    own = f"{wanted}:{indices[local_rank(recipe.ranks)]}"
    if wanted == gpu and 0 < count <= max(indices):
        advice = " Under SLURM ask for them with --gpus-per-node, since --gpus-per-task hides the others."
        advice *= launcher(recipe.ranks) == "srun"
        raise UserError(f"this process sees only {count} of them.{advice}", "trainer.devices")
    if trainer.accelerator == "auto":
        wanted = _automatic(recipe, spaces, own, why_large) if count else "cpu"
    elif wanted != "cpu" and (problem := obstacle(own, spaces)):
        raise UserError(f'{problem}. Use "cpu" or "auto".', "trainer.accelerator")
    if wanted == "cpu" and isinstance(trainer.devices, list):
        raise UserError("on the CPU this is a count of ranks, not a list", "trainer.devices")
    return wanted


def _automatic(recipe: Recipe, spaces: Spaces, device: str, why_large: str | None) -> str:
    reason = "trainer.devices asks for it" if recipe.trainer.devices != 1 else why_large
    if recipe.runner.load().asynchronous and recipe.trainer.devices == 1:
        problem: str | None = "workers with small batches would only queue for one GPU"
    else:
        problem = obstacle(device, spaces) if reason else "this network is too small to gain from the GPU"
    notice(
        f"It trains on the CPU, since {problem}." if problem else f"It trains on {device}, since {reason}."
    )
    return "cpu" if problem else device.partition(":")[0]


def playing_device(recipe: Recipe, spaces: Spaces) -> str:
    """For a saved agent: a GPU if its run had one, and this machine has one too."""
    if recipe.trainer.accelerator == "cpu":
        return "cpu"
    kind, count = present_gpus()
    if (problem := obstacle(f"{kind}:0", spaces)) and count:
        notice(f"It plays on the CPU, since {problem}.")
    return "cpu" if problem else f"{kind}:0"


def prepare_cuda(device: str, benchmark: bool) -> None:
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = benchmark, not benchmark
    # Later releases of torch send some plain operations to Triton, which needs Python.h and a C compiler.
    if native := getattr(torch.backends, "python_native", None):
        native.triton.enabled = False
