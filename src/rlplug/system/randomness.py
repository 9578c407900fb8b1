"""The global random generators of Python, NumPy and torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globally(seed: int) -> None:
    """Many environments draw from the global generators. A process without torch stays without it."""
    import numpy as np

    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def random_state() -> dict[str, Any]:
    """The global generators, as tensors and plain data."""
    name, key, *rest = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "numpy": [name, np.asarray(key).tolist(), *rest]}
    state["torch"] = torch.get_rng_state()
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def private_randomness() -> Iterator[None]:
    """Puts the global generators back as they were."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
