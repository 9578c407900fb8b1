"""Answers the signals that stop a run."""

import signal
import threading
from typing import Any

from lightning.pytorch import Callback, Trainer

from rlplug.system.errors import Stopped
from rlplug.system.processes import STOP_SIGNALS
from rlplug.training.module import Training


class Signals(Callback):
    """The first Ctrl-C, SIGTERM or SIGUSR1 saves and ends the run; a second Ctrl-C ends it at once.

    These handlers replace Lightning's, which save nothing and exit with 0 or 1, until `close`.
    """

    def __init__(self, training: Training) -> None:
        self.training = training
        is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
        numbers = STOP_SIGNALS if is_main else []
        self._originals = {number: signal.signal(number, self._handle) for number in numbers}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for number in self._originals:  # Lightning has just set its own
            signal.signal(number, self._handle)

    def close(self) -> None:
        for number, original in self._originals.items():
            signal.signal(number, original or signal.SIG_DFL)  # None if it was set from C

    def _handle(self, number: int, frame: Any) -> None:
        if self.training.own_signal and number == signal.SIGINT:
            raise Stopped(number)
        self.training.own_signal = number
