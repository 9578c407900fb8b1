"""Finding, writing and reading a run's checkpoints."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlplug.system.errors import UserError
from rlplug.system.files import replacing

FORMAT_VERSION = 3


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.ckpt"


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    import torch

    from rlplug.runs.plain_data import pack

    packed = pack({**contents, "format_version": FORMAT_VERSION}, path.name)
    with replacing(path) as file:
        try:
            torch.save(packed, file)
        except RuntimeError as error:  # torch hides a full disk behind a complaint about its own position
            raise error.__context__ or error from None


def find_checkpoint(folder: Path, name: str | None) -> Path:
    """The named checkpoint or, with None, the best if there is one yet and otherwise the latest."""
    paths = [checkpoint_path(folder, each) for each in ([name] if name else ["best", "latest"])]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise UserError(f"{folder} is not a run with a {name or 'saved'} checkpoint: {paths[0]} is missing.")
    return path


def read_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    from rlplug.runs.migrations import NUMPY_SCALARS, upgrade
    from rlplug.runs.plain_data import unpack

    try:
        with torch.serialization.safe_globals(NUMPY_SCALARS):
            contents = torch.load(path, map_location="cpu", weights_only=True)
        version = int(contents["format_version"])
        if version <= FORMAT_VERSION:
            _verify(path, contents)
            contents = upgrade(unpack(contents))
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or is not an rlplug checkpoint ({type(error).__name__})."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this rlplug reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return contents


def _verify(path: Path, contents: dict[str, Any]) -> None:
    """torch writes a checksum for each tensor, and never reads it."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() or {"recipe", "spaces", "agent", "steps"} - contents.keys():
            raise zipfile.BadZipFile
    json.dumps(contents["recipe"])  # in a set or in bytes, a name of code would be overlooked
