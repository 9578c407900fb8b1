"""The one LightningModule. A training step is one chunk of the runner's work."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule

from rlplug.errors import TrainingError
from rlplug.learner import Report, Runner, Team
from rlplug.saved import pack_agent
from rlplug.setup import Setup

CHUNK_SECONDS = 0.25  # long enough to hide Lightning's overhead, short enough to answer a signal


class Training(LightningModule):
    """The counters here are equal on all ranks, so callbacks that go by them act in step.

    Where a chunk ends never changes what is learned, so chunks can be sized by the clock.
    """

    def __init__(self, setup: Setup, runner: Runner) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.run_setup, self.recipe, self.runner = setup, setup.recipe, runner
        self.steps = self.previous_steps = self.updates = 0
        self.seconds = 0.0
        self.report = Report()
        """What happened in the last chunk."""
        self.eval_return: float | None = None
        """The mean return of an evaluation that followed the last chunk."""
        self.signal = 0
        """The signal that some rank had received by the end of the last chunk."""
        self.own_signal = 0
        self._chunk_steps = 1

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning counts optimiser steps in `global_step`. This one moves nothing, and counts chunks.
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def train_dataloader(self) -> Sequence[int]:
        return range(2**31 - 1)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        average = self._average if trainer.world_size > 1 else None
        rank = Team(trainer.global_rank, trainer.world_size, str(trainer.strategy.root_device), average)
        self.runner.start(self.run_setup.make_learner, rank)

    def on_train_start(self) -> None:
        self._began = time.perf_counter()

    def training_step(self, chunk: int) -> None:
        run = self.recipe.run
        periods = [period for period in (run.log_period, self.recipe.evaluation.period) if period]
        ends = [(self.steps // period + 1) * period for period in periods]
        until = min(*ends, self.steps + self._chunk_steps, run.steps or sys.maxsize)
        began = time.perf_counter()
        steps, report = self.runner.advance(self.steps, until)
        now = time.perf_counter()
        shares = self._gather((report, self.own_signal, now - began, now - self._began))
        reports, signals, durations, clocks = zip(*shares, strict=True)

        self.previous_steps, self.steps, self.seconds = self.steps, steps, clocks[0]
        self.report, self.signal, self.eval_return = Report.combine(reports), max(signals), None
        self.updates += self.report.updates
        self._chunk_steps = math.ceil((steps - self.previous_steps) * CHUNK_SECONDS / durations[0]) or 1
        self.optimizers().step()  # type: ignore[union-attr]
        for name, (total, _) in self.report.metrics.items():
            if not math.isfinite(total):
                raise TrainingError(
                    f"{name} became {total} between steps {self.previous_steps:,} and {steps:,}. Look "
                    "for NaN or infinity in the observations and rewards, or lower algorithm.lr."
                )
        self.trainer.should_stop = bool(
            self.signal
            or self.report.finished
            or steps >= (run.steps or math.inf)
            or self.seconds >= 60 * (run.minutes or math.inf)
        )

    def has_crossed(self, period: int | None) -> bool:
        """Whether the last chunk reached a multiple of `period`."""
        return bool(period and self.steps // period > self.previous_steps // period)

    def packed_agent(self) -> dict[str, Any]:
        return pack_agent(self.run_setup, self.runner.learner.agent_state(), self.steps)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        learner = self.runner.learner.state_dict()
        checkpoint.update(self.packed_agent(), learner=learner, updates=self.updates, seconds=self.seconds)

    def _average(self, tensor: torch.Tensor) -> None:
        torch.distributed.all_reduce(tensor)
        tensor /= self.trainer.world_size

    def _gather(self, share: Any) -> list[Any]:
        shares = [share] * self.trainer.world_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, share)
        return shares
