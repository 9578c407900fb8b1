"""Keeps the terminal for what users need to read."""

import os
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from rlplug.system.output import printable

LIBRARY_FILE = re.compile(r"-packages[\\/](lightning|torch|torchrl|tensordict)[\\/]")


def say(message: str = "", file: TextIO | None = None) -> None:
    """Prints lines, which may hold a user's text."""
    print("\n".join(map(printable, message.split("\n"))), file=file, flush=True)


def wrapped(text: str) -> str:
    """For a terminal. Options at its end, from the first `--set`, stay on one line that can be pasted."""
    words, first, options = text.partition("--set ")
    return textwrap.fill(words, 100) + f"\n  {first}{options}" * bool(first)


def notice(message: str) -> None:
    say(message, sys.stderr)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides what Lightning and torch warn of in their own use. An environment's warnings still show."""
    show = warnings.showwarning

    def show_others(message: Any, category: Any, filename: str, *details: Any, **more: Any) -> None:
        if not LIBRARY_FILE.search(filename):
            show(message, category, filename, *details, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show_others  # not a filter, since importing TorchRL puts its own in front
        yield


def reserve_stdout() -> TextIO:
    """Standard output, for the caller alone: all else that this process prints goes to standard error.

    It is never handed back, because a simulator's C code may flush its own buffer as late as the exit.
    """
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return reserved
