"""Moves a learner's state to and from a checkpoint, in the learner's own process.

Two kinds of entry go to files of their own, which never change once written. A tensor under a key that
begins with "block:" is written only if no earlier checkpoint has a block of that name. Bytes under the
key "pickle" are signed, and come back as None unless they are the user's own or the run is trusted.
The name of each file ends in a checksum of its content.
"""

import hashlib
import io
import zlib
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlplug.contracts.learner import Learner
from rlplug.runs.checkpoints import checkpoint_path, read_checkpoint
from rlplug.runs.plain_data import pack
from rlplug.runs.trust import sign
from rlplug.system.errors import UserError
from rlplug.system.files import replacing
from rlplug.system.randomness import random_state, set_random_state

PARTS = "checkpoints/parts"


def save(learner: Learner, folder: Path, index: int) -> bytes:
    """Writes the parts, and gives the rest, serialised for its way to the main process."""
    parts, names = folder / PARTS, []
    written = {
        path.name.partition("+")[0]: path.name for path in parts.glob("*+*") if path.suffix != ".partial"
    }

    def divert(key: str, value: Any) -> str:
        if key == "pickle":
            stem, suffix = f"simulator-{sign(value)}", "pickle"
        else:
            stem, suffix = f"block-{index}-{hashlib.sha256(key.encode()).hexdigest()[:24]}", "npy"
        if stem not in written:
            content: Any = value if key == "pickle" else np.ascontiguousarray(value.numpy(force=True))
            written[stem] = f"{stem}+{_checksum(content)}.{suffix}"
            parts.mkdir(parents=True, exist_ok=True)
            with replacing(parts / written[stem], f".{index}") as file:
                if key != "pickle":  # `np.save` would not say why a write had failed
                    np.lib.format.write_array_header_1_0(
                        file, np.lib.format.header_data_from_array_1_0(content)
                    )
                file.write(content)
        names.append(written[stem])
        return written[stem]

    file = io.BytesIO()
    state = pack(_map_parts(learner.state_dict(), divert), "The learner's state")
    torch.save({"state": state, "random": random_state(), "parts": names}, file)
    return file.getvalue()


def _checksum(content: Any) -> str:
    return f"{zlib.crc32(content):08x}"


def unpack(saved: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)


def restore(learner: Learner, saved: dict[str, Any], folder: Path, is_trusted: bool) -> list[str]:
    """Returns a sentence about each thing that could not be restored."""

    def fetch(key: str, name: str) -> Any:
        path = folder / PARTS / Path(name).name
        stem, _, checksum = path.stem.partition("+")  # format 2 had no checksums
        if key == "pickle" and not path.is_file():
            return None
        content: Any = path.read_bytes() if key == "pickle" else np.load(path, "c", allow_pickle=False)
        if checksum and checksum != _checksum(content):
            if key == "pickle":  # only the episodes under way are lost
                return None
            raise UserError(
                f"{path} is damaged: it does not match its checksum. Restore it from a copy, or start a new "
                f"run from the agent with --set run.init_from={folder}"
            )
        if key != "pickle":
            return torch.from_numpy(content)
        return content if is_trusted or stem == f"simulator-{sign(content)}" else None

    lost = learner.load_state_dict(_map_parts(saved["state"], fetch))
    set_random_state(saved["random"])
    return lost or []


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
    mapped = copy(state)
    for key, value in state.items():
        is_part = isinstance(key, str) and (key == "pickle" or key.startswith("block:")) and value is not None
        mapped[key] = change(key, value) if is_part else _map_parts(value, change)
    return mapped
