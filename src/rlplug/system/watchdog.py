"""Ends a run that has hung."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rlplug.system.console import notice
from rlplug.system.errors import TrainingError

TICK_SECONDS = 0.25
GRACE_SECONDS = 20  # in which workers are closed
LEAST_AT_START = 120  # seconds, for importing, starting workers and recording graphs

_poll = ContextVar[Callable[[], object]]("poll", default=bool)


def still_working() -> None:
    """Call it now and then in a long move. It shows that the run has not hung, and raises to give up."""
    _poll.get()()


@contextmanager
def polling(poll: Callable[[], object]) -> Iterator[None]:
    token = _poll.set(poll)
    try:
        yield
    finally:
        _poll.reset(token)


class Watchdog:
    """Raises in the main thread or, if that is stuck outside Python, ends the process with exit code 1.

    It counts its own ticks and not the time, so that a job that was suspended has not hung.
    """

    def __init__(self, minutes: float) -> None:
        self.seconds, self.is_starting, self.is_paused = 60 * minutes, True, False
        self.last_words: Callable[[TrainingError], None] = lambda error: None
        self._silence, self._has_raised = 0.0, False
        self._error: TrainingError | None = None
        self._watched, self._closed = threading.get_ident(), threading.Event()
        self._can_raise = hasattr(signal, "SIGUSR2") and threading.current_thread() is threading.main_thread()
        if self._can_raise:
            self._original = signal.signal(signal.SIGUSR2, self._raise)
        threading.Thread(target=self._watch, daemon=True).start()

    def feed(self) -> None:
        self._silence = 0.0

    def close(self) -> None:
        self._closed.set()
        if self._can_raise:
            signal.signal(signal.SIGUSR2, self._original or signal.SIG_DFL)

    def _watch(self) -> None:
        while self._silence < max(self.seconds, LEAST_AT_START * self.is_starting):
            if self._closed.wait(TICK_SECONDS):
                return
            self._silence += 0 if self.is_paused else TICK_SECONDS
        where = "".join(traceback.format_stack(sys._current_frames()[self._watched], limit=4)).rstrip()
        message = (
            f"The run hung: nothing happened for {self._silence:,.0f} s, which is past run.hang_minutes."
        )
        self.end_run(TrainingError(f"{message} It was here:\n{where}"), GRACE_SECONDS)

    def end_run(self, error: TrainingError, seconds_to_answer: float) -> None:
        """From another thread than the watched one."""
        self._error = error
        if self._can_raise and not self._closed.is_set():
            signal.pthread_kill(self._watched, signal.SIGUSR2)
        if self._closed.wait(seconds_to_answer) or (self._has_raised and self._closed.wait(GRACE_SECONDS)):
            return
        try:
            self.last_words(error)
            notice("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        finally:
            os._exit(1)

    def _raise(self, number: int, frame: Any) -> None:
        if self._error is not None:
            self._has_raised = True
            raise self._error
