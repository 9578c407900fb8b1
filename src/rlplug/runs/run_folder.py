"""The files of one run."""

import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlplug.runs.checkpoints import checkpoint_path, find_checkpoint, read_checkpoint
from rlplug.system.errors import UserError
from rlplug.system.files import write_text

CONTENTS = ("recipe.toml", "metrics.csv", "summary.json", "checkpoints", "tensorboard")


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


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_text(folder / "summary.json", json.dumps(summary, indent=2, default=str) + "\n")
