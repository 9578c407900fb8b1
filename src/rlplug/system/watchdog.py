"""Ends a run that has hung."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from rlplug.system.console import notice
from rlplug.system.errors import TrainingError

TICK_SECONDS = 0.25
GRACE_SECONDS = 20  # in which workers are closed
LEAST_AT_START = 120  # seconds, for importing, starting workers and recording graphs


class Watchdog:
    """Raises in the main thread or, if that is stuck outside Python, ends the process with exit code 1.

    It counts its own ticks and not the time, so that a job that was suspended has not hung.
    """

    def __init__(self, minutes: float) -> None:
        self.seconds, self.is_starting, self.is_paused = 60 * minutes, True, False
        self.last_words: Callable[[TrainingError], None] = lambda error: None
        self._silence = 0.0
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
        self._error = TrainingError(
            f"The run hung: nothing happened for {self._silence:,.0f} s, which is past run.hang_minutes. "
            f"It was here:\n{where}"
        )
        if self._can_raise:
            signal.pthread_kill(self._watched, signal.SIGUSR2)
        if not self._closed.wait(GRACE_SECONDS):
            try:
                self.last_words(self._error)
                notice("\n".join([f"error: {self._error}", *getattr(self._error, "__notes__", [])]))
            finally:
                os._exit(1)

    def _raise(self, number: int, frame: Any) -> None:
        if self._error is not None:
            raise self._error
