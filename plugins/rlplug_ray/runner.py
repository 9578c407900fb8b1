"""The main process only directs. Within a chunk no worker waits for another; between chunks all pause."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from math import ceil
from typing import Any

import cloudpickle
import numpy as np

from rlplug import Learner, Report, Runner, Team, TrainingError, UserError
from rlplug_ray import RaySettings
from rlplug_ray.cluster import connected

MOST_LOSSES_IN_A_ROW = 3
POLL_SECONDS = 0.2
EXIT_SECONDS = 5


@dataclass
class _Seat:
    """A place in the team, which outlasts the worker in it."""

    actor: Any = None
    joining: Any = None
    """The call that has to end before a new worker is given work."""
    speed: float = 1.0
    losses: int = 0


class _View:
    """Stands for the learner of the main process, which has none."""

    def __init__(self, agent_state: Callable[[], dict[str, Any]]) -> None:
        self.agent_state = agent_state


class RayRunner(Runner):
    asynchronous = True

    def __init__(self, settings: RaySettings) -> None:
        super().__init__(settings)
        self._stack, self._seats = ExitStack(), list[_Seat]()
        self._shards: list[Any] = []
        self._statistics: list[Any] = []
        self._now = self._replaced = 0

    @classmethod
    def learners_per_rank(cls, settings: RaySettings) -> int:
        return settings.workers

    @classmethod
    def remote_cores(cls, settings: RaySettings) -> int | None:
        return settings.cores_per_worker if settings.address else None

    def start(self, make_learner: Callable[[Team], Learner], rank: Team) -> None:
        settings = self.settings
        self._ray = ray = self._stack.enter_context(connected(settings))
        from rlplug_ray.shard import Shard
        from rlplug_ray.worker import Worker

        cores, free = self.remote_cores(settings) or 1, ray.cluster_resources().get("CPU", 0)
        if settings.workers * cores > free:
            raise UserError(
                f"need {settings.workers * cores} cores, and the cluster has {free:.0f}", "runner.workers"
            )
        gpus = sum(device.startswith("cuda") for device in rank.devices)
        share = 1 / ceil(settings.workers / gpus) if gpus else 0
        spread = {"scheduling_strategy": "SPREAD"}
        self._new_worker = ray.remote(Worker).options(num_cpus=cores, num_gpus=share, **spread).remote
        new_shard = ray.remote(Shard).options(num_cpus=0, **spread).remote
        self._shards = [
            new_shard(settings.max_staleness or max(20, 4 * settings.workers)) for _ in range(settings.shards)
        ]
        self._make_learner, self._device = cloudpickle.dumps(make_learner), "cuda:0" if gpus else "cpu"
        self._seats = [_Seat() for _ in range(settings.workers)]
        for call in [self._seat(index) for index in range(settings.workers)]:
            self._wait(call)
        self._spread_from_first()
        self.learner = _View(lambda: self._call(0, "agent_state", self._statistics))  # type: ignore[assignment]

    def advance(self, now: int, until: int) -> tuple[int, Report]:
        reports = []
        while now < until:
            self._now, ready = now, self._ready()
            # Each gets work in step with its speed, so that they end the chunk together.
            speed = sum(self._seats[index].speed for index in ready)
            paces = {index: speed / self._seats[index].speed for index in ready}
            calls = {
                index: self._seats[index].actor.advance.remote(
                    now, ceil((until - now) / pace), pace, self._statistics
                )
                for index, pace in paces.items()
            }
            statistics = []
            for index, call in calls.items():
                with suppress(_Lost):
                    seat = self._seats[index]
                    taken, own_speed, report, own = self._wait(call, index)
                    seat.speed, seat.losses = (seat.speed + own_speed) / 2, 0
                    now += taken
                    reports.append(report)
                    statistics.append(own)
            if statistics:
                self._statistics = [
                    np.mean(each, 0).astype(each[0].dtype) for each in zip(*statistics, strict=True)
                ]
        report = Report.combine(reports)
        report.counts["workers_replaced"], self._now, self._replaced = self._replaced, now, 0
        return now, report

    def visit(self, function: Callable[[Learner, int], Any]) -> list[Any]:
        pickled = cloudpickle.dumps(function)
        calls = [seat.actor.visit.remote(pickled, self._statistics) for seat in self._seats]
        results = []
        for index, call in enumerate(calls):
            try:
                results.append(self._wait(call, index))
            except _Lost:
                results.append(self._call(index, "visit", pickled, self._statistics))
        self._spread_from_first()  # the function may have loaded other weights
        return results

    def close(self) -> None:
        with self._stack:
            workers = [seat.actor for seat in self._seats if seat.actor is not None]
            if workers:
                calls = [worker.close.remote() for worker in workers]
                self._ray.wait(calls, num_returns=len(calls), timeout=EXIT_SECONDS)
            for actor in workers + self._shards:
                self._ray.kill(actor)

    def _spread_from_first(self) -> None:
        self._call(0, "upload")
        self._statistics = self._call(0, "statistics")
        for index in range(len(self._seats)):
            self._call(index, "download")

    def _seat(self, index: int) -> Any:
        self._seats[index].actor = actor = self._new_worker()
        team = Team(index, len(self._seats), self._device)
        return actor.start.remote(
            sys.path, self._make_learner, team, self._shards, self.settings.outlier_deviations
        )

    def _ready(self) -> list[int]:
        """The seats whose worker can take work. It waits only while there is none."""
        while True:
            for index, seat in enumerate(self._seats):
                if seat.joining is not None and self._ray.wait([seat.joining], timeout=0)[0]:
                    with suppress(_Lost):
                        self._wait(seat.joining, index)
                        seat.joining = None
            if ready := [index for index, seat in enumerate(self._seats) if seat.joining is None]:
                return ready
            self._ray.wait([seat.joining for seat in self._seats], timeout=POLL_SECONDS)

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        while True:
            with suppress(_Lost):
                return self._wait(getattr(self._seats[index].actor, method).remote(*arguments), index)

    def _wait(self, call: Any, index: int | None = None) -> Any:
        """The result. If the worker in seat `index` was lost, it seats another and raises `_Lost`."""
        errors = self._ray.exceptions
        while not self._ray.wait([call], timeout=POLL_SECONDS)[0]:
            pass  # Python answers signals between the waits
        try:
            return self._ray.get(call)
        except errors.RayTaskError as error:
            if isinstance(error.cause, errors.RayActorError):
                raise TrainingError("A parameter server was lost, and its weights with it.") from None
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise TrainingError(f"A worker failed:\n{error.traceback_str}") from None
        except (errors.RayActorError, errors.OutOfMemoryError) as error:
            if index is None or self._seats[index].losses >= MOST_LOSSES_IN_A_ROW:
                raise TrainingError(f"A worker dies before it has done any work: {error}") from None
        seat = self._seats[index]
        seat.losses, self._replaced = seat.losses + 1, self._replaced + 1
        self._seat(index)
        seat.joining = seat.actor.join.remote(self._now, self._statistics)
        raise _Lost


class _Lost(Exception):
    pass
