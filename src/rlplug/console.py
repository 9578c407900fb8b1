"""Keeps the terminal for what users need to read."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides what Lightning and torch warn of in their own use. An environment's warnings still show."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(lightning|torch|torchrl|tensordict)(\.|$)")
        yield


def reserve_stdout() -> TextIO:
    """Standard output, for the caller alone: all else that this process prints goes to standard error.

    It is never handed back, because a simulator's C code may flush its own buffer as late as the exit.
    """
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return reserved
