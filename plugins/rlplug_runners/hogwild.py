"""Hogwild (Recht et al., 2011) as A3C uses it: each worker acts, and learns into shared memory unlocked.

The main process is worker 0. Within a chunk no worker waits for another; between chunks they all pause,
so that checkpoints and evaluations see weights that are not half written.
"""

import atexit
import gc
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from rlplug import Child, Learner, Report, Runner, Team, TrainingError
from rlplug_runners import HogwildSettings

POLL_SECONDS = 0.1


class _Failure(str):
    """A worker's traceback."""


class HogwildRunner(Runner):
    asynchronous = True
    chunk_seconds = 1.0  # at each end, workers wait for the last one's segment

    def __init__(self, settings: HogwildSettings) -> None:
        super().__init__(settings)
        context = multiprocessing.get_context("spawn")
        # One counter for each worker, so that none is ever written by two.
        self._counts = context.RawArray("q", settings.workers)
        self._beats = context.RawArray("q", settings.workers)
        self._stop = context.RawValue("b")
        self._workers = {
            index: Child(f"Worker {index}", _work, self._counts, self._beats, self._stop, index)
            for index in range(1, settings.workers)
        }
        self._started = False

    @classmethod
    def learners_per_rank(cls, settings: HogwildSettings) -> int:
        return settings.workers

    def start(self, make_learner: Callable[[Team], Learner], rank: Team) -> None:
        self._started, self._rank = True, rank
        if self._workers:
            self._send((list(sys.path), cloudpickle.dumps(make_learner), rank.devices))
        with _own_core(0, len(self._counts)):
            self.learner = make_learner(
                Team(0, len(self._counts), rank.devices[0], is_stopping=self._is_stopping)
            )
        self._send(self.learner.share(None))
        self._receive()

    def advance(self, now: int, until: int) -> tuple[int, Report]:
        self._counts[0] += now - sum(self._counts)
        self._stop.value = False
        self._send(until)
        with _own_core(0, len(self._counts)):
            own = _learn_until(self.learner, self._counts, self._stop, 0, until)
        report = Report.combine([own, *self._receive()])
        return sum(self._counts), report

    def visit(self, function: Callable[[Learner, int], Any]) -> list[Any]:
        self._send(cloudpickle.dumps(function))
        return [function(self.learner, 0), *self._receive()]

    def close(self) -> None:
        self._stop.value = True  # ends a chunk that is under way
        for worker in self._workers.values():
            worker.pipe.close()  # so that they close their environments beside this process's
            if not self._started:
                worker.process.kill()
        try:
            super().close()
        finally:
            Child.end_all(self._workers.values())

    def _is_stopping(self) -> bool:
        if self._rank.is_stopping():
            self._stop.value = True
        return self._stop.value

    def _send(self, message: Any) -> None:
        for worker in self._workers.values():
            worker.send(message)

    def _receive(self) -> list[Any]:
        replies = []
        for index, worker in self._workers.items():
            try:
                beats = self._beats[index]
                while not wait([worker.pipe], POLL_SECONDS):
                    if beats != (beats := self._beats[index]):  # only a worker that steps shows life
                        self._is_stopping()
            except TrainingError as error:
                raise TrainingError(f"Worker {index} does not answer. {error}") from None
            reply = worker.receive()
            if isinstance(reply, _Failure):
                raise TrainingError(f"Worker {index} failed:\n{reply}")
            replies.append(reply)
        return replies


@contextmanager
def _own_core(index: int, workers: int) -> Iterator[None]:
    """With exactly one worker for each core, keeps a worker and its simulator's threads on theirs.

    Left free, a simulator's thread often wakes on the other worker's core, and waits there.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) != workers:
        yield
        return
    os.sched_setaffinity(0, [cores[index]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _learn_until(learner: Learner, counts: Any, stop: Any, index: int, until: int) -> Report:
    while (now := sum(counts[:])) < until and not stop.value:
        counts[index] += learner.advance(now, 1)
    return learner.report()


def _work(pipe: Any, counts: Any, beats: Any, stop: Any, index: int) -> None:
    warnings.simplefilter("ignore")  # worker 0 shows the same ones
    atexit.register(gc.freeze)  # a last search for cycles would keep the main process waiting
    from rlplug import GradientLearner  # noqa: F401 - seconds of importing, beside the main process's own

    def is_stopping() -> bool:
        beats[index] += 1
        return stop.value

    try:
        sys.path[:], make_learner, devices = pipe.recv()
        team = Team(index, len(counts), devices[index % len(devices)], is_stopping=is_stopping)
        with _own_core(index, team.size), closing(cloudpickle.loads(make_learner)(team)) as learner:
            learner.share(pipe.recv())
            pipe.send(None)
            while True:
                if isinstance(order := pipe.recv(), bytes):
                    pipe.send(cloudpickle.loads(order)(learner, index))
                else:
                    pipe.send(_learn_until(learner, counts, stop, index, order))
    except Exception:
        with suppress(OSError):  # a closed pipe is the order to exit
            pipe.send(_Failure(traceback.format_exc()))
