"""The global random generators of Python, NumPy and torch. A process without torch stays without it."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def seed_globally(seed: int) -> None:
    """Many environments draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def random_state() -> dict[str, Any]:
    """The global generators, as tensors and plain data."""
    import torch

    name, key, *rest = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "numpy": [name, np.asarray(key).tolist(), *rest]}
    state["torch"] = torch.get_rng_state()
    return state | {kind: module.get_rng_state() for kind, module in _gpus_in_use().items()}


def set_random_state(state: dict[str, Any]) -> None:
    import torch

    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    for kind, module in _gpus_in_use().items():
        if kind in state:
            module.set_rng_state(state[kind])


def _gpus_in_use() -> dict[str, Any]:
    """Asking CUDA for its generator would start it, in a process that may never need it."""
    import torch

    in_use = {"cuda": torch.cuda.is_initialized(), "mps": torch.backends.mps.is_available()}
    return {kind: getattr(torch, kind) for kind, is_used in in_use.items() if is_used}


@contextmanager
def private_randomness() -> Iterator[None]:
    """Puts the global generators back as they were."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
