"""The files of one run."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from rlplug.errors import UserError

FORMAT_VERSION = 3
CONTENTS = ("recipe.toml", "metrics.csv", "summary.json", "checkpoints", "tensorboard")


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    unfinished = path.with_name(f"{path.name}{writer}.partial")
    try:
        unfinished.unlink(missing_ok=True)  # in someone else's folder it could be a link to any file
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        unfinished.unlink(missing_ok=True)


def has_begun(path: Path) -> bool:
    return (path / "checkpoints").is_dir()


def is_false_start(path: Path) -> bool:
    """Whether the folder is of a run that ended before it had any result, so that nothing can be lost."""
    recipe, metrics, latest = path / "recipe.toml", path / "metrics.csv", checkpoint_path(path, "latest")
    saved = {it.name.partition(".")[0] for it in (path / "checkpoints").iterdir()}
    is_ours = b"checkpoint_minutes" in recipe.read_bytes() if recipe.exists() else not metrics.exists()
    has_rows = metrics.exists() and len(metrics.read_bytes().splitlines()) > 1
    if not is_ours or has_rows or saved - {"parts", "latest"}:
        return False
    return not latest.exists() or read_checkpoint(latest)["steps"] == 0


def require_resumable(path: Path) -> None:
    if has_begun(path) and not checkpoint_path(path, "latest").exists():
        advice = f" A new run can start from its agent, with --set run.init_from={path}"
        raise UserError(
            f"{path} has no checkpoints/latest.ckpt to go on from, and what it holds is not overwritten."
            + advice * checkpoint_path(path, "best").exists()
        )
    find_checkpoint(path, "latest")


def require_unused(path: Path) -> None:
    if found := [name for name in CONTENTS if (path / name).exists()]:
        raise UserError(
            f"{path} already holds a run ({found[0]}), and none is overwritten. Choose another folder, "
            "or pass --resume to continue it."
        )


def lock(path: Path, stack: ExitStack) -> None:
    """Keeps other processes out until `stack` closes. The system frees the lock of one that was killed."""
    try:
        stack.enter_context(FileLock(path / ".lock", timeout=0))
    except Timeout:
        raise UserError(f"{path} is in use by another rlplug, which is still running.") from None
    except OSError as error:
        raise UserError(f"Cannot write to the run folder: {error}") from None


def create(path: Path | None, label: str, stack: ExitStack, starts_over: bool = False) -> Path:
    """Claims `path`, or a new folder under runs/. `starts_over` takes a locked run that saved nothing."""
    try:
        path = path or _new_folder(re.sub(r"[^\w.-]+", "-", label))
        if not starts_over:
            path.mkdir(parents=True, exist_ok=True)
            lock(path, stack)
            require_unused(path)
        (path / "checkpoints").mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the run folder: {error}") from None
    return path


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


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

    from rlplug.plain_data import pack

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

    from rlplug.migrations import NUMPY_SCALARS, upgrade
    from rlplug.plain_data import unpack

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


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_text(folder / "summary.json", json.dumps(summary, indent=2, default=str) + "\n")
