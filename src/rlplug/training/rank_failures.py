"""Ends every rank when one fails. Under NCCL the others would wait in a collective, and notice nothing."""

import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import torch

from rlplug.system.errors import TrainingError, UserError
from rlplug.system.watchdog import Watchdog

KEY = "rlplug/failure"
POLL_SECONDS = 0.2


class FailureBoard:
    """The first rank to fail writes its error to the process group's store, which every rank watches."""

    is_known_to_all = False
    """Whether this process has met a failure that the other ranks have been told of."""

    def __init__(self, rank: int, watchdog: Watchdog) -> None:
        self._rank, self._watchdog, self._closed = rank, watchdog, threading.Event()
        group: Any = torch.distributed.group.WORLD
        self._store = group.get_group_store().clone()  # a connection that no collective can hold up
        threading.Thread(target=self._watch, daemon=True).start()

    def post(self, error: BaseException) -> BaseException:
        """Gives the job's first error, of which this one may be only a consequence."""
        self._closed.set()
        FailureBoard.is_known_to_all = True
        is_explained = isinstance(error, UserError | TrainingError)
        details = str(error) if is_explained else "".join(traceback.format_exception(error)).rstrip()
        own = f"Rank {self._rank} failed:\n{details}"
        with suppress(RuntimeError):  # the store has gone with the first rank
            first = self._store.compare_set(KEY, "", own).decode()
            time.sleep(2 * POLL_SECONDS)  # in which the others read it
            return error if first == own or is_explained else TrainingError(first)
        return error

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        message = None
        while message is None and not self._closed.wait(POLL_SECONDS):
            try:
                message = self._store.get(KEY).decode() if self._store.check([KEY]) else None
            except RuntimeError:
                message = "The first rank has gone."
        # This rank may be about to end by itself. The first has less time, so that it has the last word.
        if message is not None and not self._closed.wait(1):
            self._watchdog.end_run(TrainingError(message), 4 if self._rank else 2)
