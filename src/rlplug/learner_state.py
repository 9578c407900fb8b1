"""Moves a learner's state to and from a checkpoint, in the learner's own process.

Two kinds of entry go to files of their own, which never change once written. A tensor under a key that
begins with "block:" is written only if no earlier checkpoint has a block of that name. Bytes under the
key "pickle" are signed, and come back as None unless they are the user's own or the run is trusted.
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlplug.errors import UserError
from rlplug.learner import Learner
from rlplug.run_folder import checkpoint_path, read_checkpoint, replacing
from rlplug.setup import random_state, set_random_state
from rlplug.trust import sign

PARTS = "checkpoints/parts"


def save(learner: Learner, folder: Path, index: int) -> bytes:
    """Writes the parts, and gives the rest, serialised for its way to the main process."""
    parts, names = folder / PARTS, []

    def divert(key: str, value: Any) -> str:
        if key == "pickle":
            name = f"simulator-{sign(value)}.pickle"
        else:
            name = f"block-{index}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"
        if not (parts / name).exists():
            parts.mkdir(parents=True, exist_ok=True)
            with replacing(parts / name, f".{index}") as file:
                file.write(value) if key == "pickle" else np.save(file, value.numpy(force=True))
        names.append(name)
        return name

    file = io.BytesIO()
    state = _map_parts(learner.state_dict(), divert)
    torch.save({"state": state, "random": random_state(), "parts": names}, file)
    return file.getvalue()


def unpack(saved: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)


def restore(learner: Learner, saved: dict[str, Any], folder: Path, is_trusted: bool) -> list[str]:
    """Returns a sentence about each thing that could not be restored."""

    def fetch(key: str, name: str) -> Any:
        path = folder / PARTS / Path(name).name
        if key != "pickle":
            return torch.from_numpy(np.load(path, mmap_mode="c", allow_pickle=False))
        content = path.read_bytes() if path.is_file() else None
        return content if content and (is_trusted or name == f"simulator-{sign(content)}.pickle") else None

    losses = learner.load_state_dict(_map_parts(saved["state"], fetch))
    set_random_state(saved["random"])
    return losses or []


@dataclass(frozen=True)
class Restore:
    """Gives each learner its own state back or, with more or fewer now, what the first had learned."""

    folder: Path
    is_trusted: bool
    is_whole: bool

    def __call__(self, learner: Learner, index: int) -> list[str]:
        checkpoint = read_checkpoint(checkpoint_path(self.folder, "latest"))
        try:
            if not self.is_whole:
                learner.adopt(_map_parts(checkpoint["learner"], lambda *_: None), checkpoint["steps"])
                return []
            return restore(learner, checkpoint["learners"][index], self.folder, self.is_trusted)
        except (RuntimeError, LookupError, ValueError, TypeError, OSError, EOFError) as error:
            raise UserError(
                f"{self.folder} cannot go on from its checkpoint, which is damaged or does not fit the "
                f"changed settings: {type(error).__name__}: {error}"
            ) from error


def used_parts(checkpoint: dict[str, Any]) -> set[str]:
    return {name for learner in checkpoint.get("learners", ()) for name in learner["parts"]}


def drop_unused_parts(folder: Path, used: set[str]) -> None:
    """Keeps those that the latest checkpoint on the disk uses."""
    for path in (folder / PARTS).glob("*"):
        if path.name not in used and path.name.startswith(("block-", "simulator-")):
            path.unlink()


def _map_parts(state: Any, change: Callable[[str, Any], Any]) -> Any:
    if type(state) in (list, tuple):
        return type(state)(_map_parts(item, change) for item in state)
    if not isinstance(state, dict):
        return state
    mapped = state.copy()
    for key, value in state.items():
        is_part = isinstance(key, str) and (key == "pickle" or key.startswith("block:")) and value is not None
        mapped[key] = change(key, value) if is_part else _map_parts(value, change)
    return mapped
