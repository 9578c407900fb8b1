"""The files of one run."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO, Any

from rlplug.errors import UserError

FORMAT_VERSION = 1
CONTENTS = ("recipe.toml", "metrics.csv", "summary.json", "checkpoints", "tensorboard")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    unfinished = path.with_name(f"{path.name}.partial")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def require_unused(path: Path) -> None:
    if found := [name for name in CONTENTS if (path / name).exists()]:
        raise UserError(
            f"{path} already holds a run ({found[0]}), and none is overwritten. Choose another folder."
        )


def create(path: Path | None, label: str, recipe_text: str) -> Path:
    """Claims `path`, or a new folder under runs/, and writes the resolved recipe into it."""
    try:
        path = path or _new_folder(re.sub(r"[^\w.-]+", "-", label))
        require_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        (path / "checkpoints").mkdir()  # of two runs that race for a folder, only one gets past this
        (path / "recipe.toml").write_text(recipe_text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot make the run folder: {error}") from None
    return path


def _new_folder(label: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    name = f"{label}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.ckpt"


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    import torch

    with replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)


def find_checkpoint(folder: Path, name: str | None) -> Path:
    """The named checkpoint or, with None, the best if there is one yet and otherwise the latest."""
    paths = [checkpoint_path(folder, each) for each in ([name] if name else ["best", "latest"])]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise UserError(f"{folder} is not a run with a {name or 'saved'} checkpoint: {paths[0]} is missing.")
    return path


def read_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version = contents["format_version"]
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or is not an rlplug checkpoint ({type(error).__name__})."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this rlplug reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return contents


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    with replacing(folder / "summary.json") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2).encode() + b"\n")
