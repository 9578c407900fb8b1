"""What runs in the forked processes."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlplug import Stopped, TrainingError, UserError, check, notice, run


def plan(pipe: Any, recipes: list[dict[str, Any]], files: list[Path]) -> None:
    """Sends the count of GPUs, and then each recipe's `Plan` or what is wrong with it."""
    import torch

    _leave_signals_to_the_sweep()
    pipe.send(torch.cuda.device_count())
    for tables in recipes:
        try:
            pipe.send(check(tables, plugins=files))
        except Exception as error:
            pipe.send(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")


def train(
    lifeline: Any, tables: dict[str, Any], folder: Path, files: list[Path], cores: int, gpus: list[str]
) -> None:
    """Its output goes to the end of output.log. It exits as `rlplug run` would."""
    _leave_signals_to_the_sweep()
    os.environ.update(RLPLUG_CORES=str(cores), CUDA_VISIBLE_DEVICES=",".join(gpus))
    with (folder / "output.log").open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    threading.Thread(target=_stop_when_cut, args=(lifeline,), daemon=True).start()
    try:
        run(tables, plugins=files, out=folder, resume=True)
    except Stopped as stop:
        sys.exit(128 + stop.signal)
    except Exception as error:
        if not isinstance(error, UserError | TrainingError):
            notice(str(TrainingError(traceback.format_exc())))
        message = TrainingError(" ".join(str(error).split()) or type(error).__name__)  # which hides secrets
        notice(f"error: {message}")
        sys.exit(2 if isinstance(error, UserError) else 1)


def _leave_signals_to_the_sweep() -> None:
    """A terminal's Ctrl-C then reaches the sweep alone, which passes it on once."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def _stop_when_cut(lifeline: Any) -> None:
    """The sweep closes it to stop this run, and so does the sweep's death."""
    with suppress(EOFError, OSError):
        lifeline.recv()
    signal.raise_signal(signal.SIGTERM)
