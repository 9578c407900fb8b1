"""Runs jobs side by side, within the cores, the GPUs and the memory that this process may use."""

import multiprocessing
import os
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from rlplug import Plan, main_module, usable_cores, usable_memory
from rlplug_sweep import child


@dataclass(eq=False)
class Job:
    name: str
    tables: dict[str, Any]
    folder: Path
    plan: Plan | None = None
    process: Any = None
    lifeline: Any = None
    """A pipe whose closing has the run save itself and end. On Windows a signal would only kill it."""
    cores: int = 0
    gpus: list[str] = field(default_factory=list)

    def stop(self) -> None:
        self.lifeline.close()

    @property
    def least_cores(self) -> int:
        """Its threads count only if the recipe asks for them. Otherwise it takes what it is given."""
        assert self.plan is not None
        is_asked = "threads" in self.tables.get("run", {})
        return self.plan.processes * (self.plan.recipe["run"]["threads"] if is_asked else 1)

    @property
    def gpu_count(self) -> int:
        assert self.plan is not None
        trainer = self.plan.recipe["trainer"]
        devices = trainer["devices"] if trainer["accelerator"] == "cuda" else 0
        return max(devices) + 1 if isinstance(devices, list) else int(devices)


class Pool:
    def __init__(self, most_jobs: int | None, files: list[Path]) -> None:
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        self.context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        self.context.set_forkserver_preload([f"{__package__}.preloaded"])
        self.cores, self.gpus = usable_cores(), list[str]()
        self.memory = min(usable_memory(), psutil.virtual_memory().available)
        self.most_jobs, self.files = most_jobs, files
        self.running: list[Job] = []

    def plan(self, recipes: list[dict[str, Any]]) -> list[Plan | str]:
        """For each recipe its plan, or what is wrong with it. One that kills its process spoils no other."""
        plans: list[Plan | str] = []
        while len(plans) < len(recipes):
            ours, theirs = self.context.Pipe(duplex=False)
            process = self._start(child.plan, theirs, recipes[len(plans) :], self.files)
            theirs.close()
            try:
                count, visible = ours.recv(), os.environ.get("CUDA_VISIBLE_DEVICES")
                self.gpus = (visible.split(",") if visible else list(map(str, range(count))))[:count]
                while len(plans) < len(recipes):
                    plans.append(ours.recv())
            except EOFError:
                plans.append("its process died while it built the environment or the agent")
            finally:
                process.kill()
                process.join()
        return plans

    @property
    def has_room(self) -> bool:
        busy = sum(job.cores for job in self.running)
        return busy < self.cores and len(self.running) < (self.most_jobs or self.cores)

    def fits(self, job: Job, among: int) -> bool:
        """Gives a job its share, as one `among` so many. One that is too large to share runs alone."""
        at_once = min(self.most_jobs or (len(self.gpus) if job.gpu_count else self.cores), among)
        job.cores = min(max(job.least_cores, self.cores // max(at_once, 1)), self.cores)
        # Jobs share a GPU only when --jobs asks for more than there are.
        users = Counter(gpu for other in self.running for gpu in other.gpus)
        job.gpus = sorted(self.gpus, key=users.__getitem__)[: job.gpu_count]
        together = [*self.running, job]
        return not self.running or (
            self.has_room
            and sum(it.cores for it in together) <= self.cores
            and sum(it.plan.memory for it in together if it.plan) <= self.memory
            and bool(self.most_jobs or not any(map(users.get, job.gpus)))
        )

    def start(self, job: Job) -> None:
        theirs, job.lifeline = self.context.Pipe(duplex=False)
        job.process = self._start(
            child.train, theirs, job.tables, job.folder, self.files, job.cores, job.gpus
        )
        theirs.close()
        self.running.append(job)

    def ended(self, seconds: float) -> list[Job]:
        """Waits at most so long for jobs to end."""
        wait([job.process.sentinel for job in self.running], seconds)
        ended = [job for job in self.running if job.process.exitcode is not None]
        self.running = [job for job in self.running if job not in ended]
        for job in ended:
            job.stop()
        return ended

    def _start(self, function: Any, *arguments: Any) -> Any:
        process = self.context.Process(target=function, args=arguments)
        with main_module(None):
            process.start()
        return process
