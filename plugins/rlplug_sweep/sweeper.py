"""A sweep's folder, and the loop that keeps its jobs running."""

import json
import shutil
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlplug import STOP_SIGNALS, Plan, RunRecord, Stopped, UserError, say
from rlplug_sweep import dotted
from rlplug_sweep.pool import Job, Pool

ASKED = "sweep.json"
"""In each run's folder: the settings that the sweep gave it."""


class Sweeper:
    def __init__(self, folder: Path, pool: Pool, drops_buffers: bool) -> None:
        self.folder, self.pool, self.drops_buffers = folder, pool, drops_buffers
        self.waiting: deque[Job] = deque()
        self.outcomes: dict[Job, str] = {}
        """For each job that has ended: "finished", "pruned" or "failed"."""
        self.total, self.signal, self._skipped = 0, 0, 0
        self._pruned: set[Job] = set()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps other sweeps out of the folder. A signal stops the runs, which save themselves."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / ".sweep.lock", timeout=0).acquire()
        except Timeout:
            raise UserError(f"{self.folder} is in use by another sweep, which is still running.") from None
        except OSError as error:
            raise UserError(f"Cannot make the sweep's folder: {error}") from None
        originals = {number: signal.signal(number, self._stop) for number in STOP_SIGNALS}
        try:
            with lock:
                yield
        finally:
            self._stop(0)
            for job in self.pool.running:
                job.process.join()
            for number, original in originals.items():
                signal.signal(number, original)

    def is_done(self, job: Job) -> bool:
        """Whether it has finished before. Raises if its folder holds a run with other settings."""
        if not (job.folder / "recipe.toml").exists():
            return False
        try:
            before = json.loads((job.folder / ASKED).read_bytes())
        except (OSError, ValueError):
            raise UserError(
                f"{job.folder} holds a run with no readable {ASKED}. Choose another --out."
            ) from None
        now = json.loads(json.dumps(dotted(job.tables), default=str))
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            raise UserError(f"{job.folder} holds a run with another {changed[0]}. Choose another --out.")
        return RunRecord(job.folder).has_ended

    def add(self, job: Job, plan: Plan | str | None) -> None:
        """`plan` may be what is wrong with the job."""
        if self.is_done(job):
            self._skipped += 1
            self._finish(job)
        elif isinstance(plan, Plan):
            job.plan = plan
            self.waiting.append(job)
        else:
            self._tell(job, "failed", str(plan))

    def prune(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
            self._tell(job, "pruned")
        elif job in self.pool.running and job not in self._pruned:
            self._pruned.add(job)
            job.stop()

    def run(self, between: Callable[[], None] = lambda: None) -> None:
        """`between` may add and prune jobs."""
        while True:
            if not self.signal:
                between()
            while (
                self.waiting
                and not self.signal
                and self.pool.fits(self.waiting[0], self.total - self._skipped)
            ):
                self._start(self.waiting.popleft())
            if not self.pool.running:
                break
            for job in self.pool.ended(0.25):
                self._close(job)
        if self.signal:
            stopped = Stopped(self.signal)
            stopped.add_note(f"The same command goes on where each run in {self.folder} was.")
            raise stopped

    def _start(self, job: Job) -> None:
        job.folder.mkdir(parents=True, exist_ok=True)
        if not (job.folder / "recipe.toml").exists():
            (job.folder / ASKED).write_text(json.dumps(dotted(job.tables), indent=1, default=str), "utf-8")
        self.pool.start(job)
        if self.signal:  # it came while this one was not yet among the running
            job.stop()

    def _close(self, job: Job) -> None:
        code = job.process.exitcode
        if code == 0:
            self._finish(job)
        elif job in self._pruned:
            self._drop_buffer(job)
            self._tell(job, "pruned")
        elif not self.signal:
            log = job.folder / "output.log"
            last = log.read_text(encoding="utf-8", errors="replace").splitlines()[-1:] if log.exists() else []
            is_explained = code in (1, 2) and last and last[0].startswith("error: ")
            self._tell(
                job, "failed", f"{last[0][7:] if is_explained else f'it ended with code {code}.'} See {log}"
            )

    def _finish(self, job: Job) -> None:
        self._drop_buffer(job)
        record = RunRecord(job.folder)
        summary, name = record.summary, record.score_column.removeprefix("eval_")
        score, steps, seconds = record.score, summary["steps"], summary["seconds"]
        doubt = "" if summary["status"] == "finished" else f", {summary['status']}"
        self._tell(job, "finished", f"{name} {score:,.2f} after {steps:,} steps in {seconds:,.0f} s{doubt}")

    def _drop_buffer(self, job: Job) -> None:
        if self.drops_buffers and (job.folder / "checkpoints/parts").is_dir():
            shutil.rmtree(job.folder / "checkpoints/parts")

    def _tell(self, job: Job, outcome: str, details: str = "") -> None:
        self.outcomes[job] = outcome
        say(f"[{len(self.outcomes)}/{self.total}] {job.name} {outcome}{': ' * bool(details)}{details}")

    def _stop(self, number: int, frame: Any = None) -> None:
        """A second Ctrl-C gives up saving."""
        for job in self.pool.running:
            if self.signal and number == signal.SIGINT:
                job.process.kill()
            else:
                job.stop()
        self.signal = self.signal or number
