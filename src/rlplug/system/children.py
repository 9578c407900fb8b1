"""Child processes that answer over a pipe, and never outlive their parent."""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from rlplug.system.errors import TrainingError
from rlplug.system.processes import follow_parent, main_module

EXIT_SECONDS = 5


class Child:
    """Runs `serve(pipe, *arguments)` in a new Python. A closed pipe is its order to exit.

    `name` begins the message if it dies, as in "Worker 3".
    """

    def __init__(self, name: str, serve: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(serve, theirs, *arguments), name=name)
        with main_module(None):
            self.process.start()
        theirs.close()

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `receive` says why
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(EXIT_SECONDS)
            raise TrainingError(f"{self.process.name} died with exit code {self.process.exitcode}.") from None

    @staticmethod
    def end_all(children: Iterable["Child"]) -> None:
        """Those that have not exited after `EXIT_SECONDS` are killed."""
        deadline, children = time.monotonic() + EXIT_SECONDS, list(children)
        for child in children:
            child.pipe.close()
        for child in children:
            child.process.join(max(deadline - time.monotonic(), 0))
            child.process.kill()
            child.process.join()


def _main(serve: Callable[..., None], *arguments: Any) -> None:
    follow_parent()
    serve(*arguments)
