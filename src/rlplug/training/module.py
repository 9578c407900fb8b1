"""The one LightningModule. A training step is one chunk of the runner's work."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from rlplug.contracts.learner import Learner, Team
from rlplug.contracts.model import Model
from rlplug.contracts.report import Report
from rlplug.contracts.runner import Runner
from rlplug.recipe.setup import Setup
from rlplug.runs import learner_state
from rlplug.runs.checkpoints import checkpoint_path
from rlplug.runs.saved_run import pack_agent
from rlplug.runs.warm_start import fitted, read_start
from rlplug.system.console import notice
from rlplug.system.errors import TrainingError, UserError
from rlplug.system.watchdog import Watchdog
from rlplug.training.curriculum import Curriculum
from rlplug.training.job import Job

SLOW_CHUNK_SECONDS = 1


class Training(LightningModule):
    """The counters here are equal on all ranks, so callbacks that go by them act in step.

    Where a chunk ends never changes what is learned, so chunks can be sized by the clock. A resumed run
    begins with an empty chunk, after which the callbacks do what a stop had kept them from.
    """

    def __init__(self, job: Job, runner: Runner, watchdog: Watchdog, callbacks: Sequence[Callback]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job, self.recipe, self.runner, self.watchdog = job, job.setup.recipe, runner, watchdog
        self.folder: Path | None = None
        """None until the learners are built, so that bad input leaves nothing behind."""
        self.ended_by: str | None = None
        """The recipe key of the limit that was reached, or "convergence" or "signal"."""
        self.parts: set[str] = set()
        """The files of the checkpoint that the run resumed from."""
        self.steps = self.previous_steps = self.updates = 0
        self.seconds = 0.0
        self.report = Report()
        """What happened in the last chunk."""
        self.signal = 0
        """The signal that some rank had received by the end of the last chunk."""
        self.own_signal = 0
        self.stage: int | None = None
        """The curriculum's, from 1, in which the last chunk was played."""
        self.is_resuming = job.resumes is not None
        self._chunk_steps, self._is_slow, self._saves_learners = 1, True, False
        self._logged = Report()
        self._model: Model | None = None
        self._callbacks = callbacks
        self._curriculum = Curriculum(self.recipe, runner) if self.recipe.curriculum else None

    def configure_optimizers(self) -> list[torch.optim.Optimizer] | None:
        return None if self._model is None else self._model.optimizers

    def _apply(self, *_: Any, **__: Any) -> "Training":
        """Lightning would move the parameters, which a learner has placed and graphs have captured."""
        return self

    def load_state_dict(self, *_: Any, **__: Any) -> Any:
        """Each learner loads its own, in `on_load_checkpoint`."""

    def train_dataloader(self) -> Sequence[int]:
        return range(2**31 - 1)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        average = self._average if trainer.world_size > 1 else None
        device = str(trainer.strategy.root_device)
        rank = Team(
            trainer.global_rank, trainer.world_size, device, average, self._is_stopping, self._all_agree
        )
        rank = replace(rank, devices=self.recipe.trainer.device_names)
        self.runner.start(self.job.setup.make_learner, rank)
        self._learners = len(self.runner.visit(lambda *_: None))
        if self.recipe.run.init_from is not None and not self.is_resuming:
            self.runner.visit(partial(_start_from, replace(self.job.setup, environment=None)))
        if (state := self.job.adopts) is not None:
            self.runner.visit(lambda learner, _: learner.load_agent_state(state))
        if self._curriculum:
            self._curriculum.apply()
        self._hold(self.runner.model_for_callbacks())

    def _hold(self, model: Model | None) -> None:
        hooks = "on_after_backward", "on_before_optimizer_step"
        watchers = [it for it in self._callbacks if any(is_overridden(hook, it, Callback) for hook in hooks)]
        if model is None and watchers:
            raise UserError(
                f"{type(watchers[0]).__name__} reads gradients, and this algorithm or runner has none in the "
                "process that runs callbacks",
                "trainer.callbacks",
            )

        def before_step(optimizer: torch.optim.Optimizer) -> None:
            for callback in watchers:
                callback.on_after_backward(self.trainer, self)
            for callback in watchers:
                callback.on_before_optimizer_step(self.trainer, self, optimizer)

        if model is not None:
            self._model, self.algorithm = model, model.module
            if watchers:
                model.watch_steps(before_step)
        self._show_model()

    def _show_model(self) -> None:
        if self._callbacks and self._model:
            self._model.show()

    def take_in_changes(self) -> None:
        """After the recipe's callbacks have had their turn."""
        if self._callbacks and self._model:
            self._model.take_in_changes()

    def on_train_start(self) -> None:
        self._began = time.perf_counter() - self.seconds

    def training_step(self, chunk: int) -> None:
        run = self.recipe.run
        periods = [period for period in (run.log_period, self.recipe.evaluation.period) if period]
        ends = [(self.steps // period + 1) * period for period in periods]
        ends += [self._curriculum.until_step or sys.maxsize] if self._curriculum else []
        until = min(*ends, self.steps + self._chunk_steps, run.steps or sys.maxsize)
        began = time.perf_counter()
        if self._callbacks and self._model:
            self._model.take_in_changes()
            self._model.hide()
        if self.is_resuming or self.job.adopts:
            steps, report = self.steps, Report(finished=self.report.finished)
        else:
            steps, report = self.runner.advance(self.steps, until)
            self.watchdog.is_starting &= not report.updates and self.seconds < 60
        self.watchdog.feed()
        now = time.perf_counter()
        shares = self._gather((report, self.own_signal, now - began, now - self._began))
        reports, signals, durations, clocks = zip(*shares, strict=True)

        self.previous_steps, self.steps, self.seconds = self.steps, steps, clocks[0]
        self.report, self.signal = Report.combine(reports), max(signals)
        self.updates += self.report.updates
        if self._curriculum and not self.is_resuming:
            self.stage = self._curriculum.stage + 1
            self._curriculum.advance(steps, self.report.episodes, self.has_crossed(run.log_period))
        self._chunk_steps = (
            math.ceil((steps - self.previous_steps) * self.runner.chunk_seconds / (durations[0] + 1e-9)) or 1
        )
        self._is_slow = self.is_resuming or durations[0] > SLOW_CHUNK_SECONDS
        # Lightning's callbacks go by `global_step`, which here counts chunks.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self._show_model()
        for name, (total, _) in self.report.metrics.items():
            if not math.isfinite(total):
                raise TrainingError(
                    f"{name} became {total} between steps {self.previous_steps:,} and {steps:,}. Look "
                    "for huge observations or rewards, which network.normalize and "
                    "algorithm.normalize_rewards tame, or lower algorithm.lr."
                )
        causes = {
            "signal": self.signal,
            "import": self.job.adopts,
            "convergence": self.report.finished,
            "run.steps": steps >= (run.steps or math.inf),
            "run.minutes": self.seconds >= 60 * (run.minutes or math.inf),
        }
        self.ended_by = next(filter(causes.get, causes), None)
        self.trainer.should_stop = self.ended_by is not None

    def log(self, name: str, value: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        """What a callback logs joins the next row of metrics. Lightning would write rows of its own."""
        self._logged.log(name, value.compute() if hasattr(value, "compute") else value)
        total, count = self._logged.metrics[name]
        self.trainer.callback_metrics[name] = torch.tensor(total / count)

    def take_logged(self) -> Report:
        logged, self._logged = self._logged, Report()
        return logged

    def has_crossed(self, period: int | None) -> bool:
        """Whether the last chunk reached a multiple of `period`."""
        return bool(period and self.steps // period > self.previous_steps // period)

    def checkpoint(self, name: str) -> Path:
        assert self.folder is not None
        return checkpoint_path(self.folder, name)

    def packed_agent(self) -> dict[str, Any]:
        return pack_agent(self.job.setup, self.job.history, self.runner.learner.agent_state(), self.steps)

    def save_latest(self) -> None:
        self._saves_learners = True
        self.trainer.save_checkpoint(self.checkpoint("latest"), weights_only=False)
        self._saves_learners = False

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint that some other callback asks for holds the agent alone."""
        checkpoint.update(state_dict={}, optimizer_states=[])  # the agent and the learners have them
        if not self._saves_learners:
            return checkpoint.update(self.packed_agent())
        folder, first = self.folder, self.trainer.global_rank * self._learners
        assert folder is not None
        own = self.runner.visit(lambda learner, index: learner_state.save(learner, folder, first + index))
        shares = [own] * self.trainer.world_size
        if len(shares) > 1:
            torch.distributed.gather_object(own, shares if self.trainer.is_global_zero else None)
        if self.trainer.is_global_zero:
            learners = [learner_state.unpack(saved) for share in shares for saved in share]
            checkpoint.update(self.packed_agent(), learner=learners[0]["state"], learners=learners)
            checkpoint.update(updates=self.updates, seconds=self.seconds, finished=self.report.finished)
            checkpoint.update({"curriculum": self._curriculum.state_dict()} if self._curriculum else {})
        return None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        past, first = self.job.resumes, self.trainer.global_rank * self._learners
        assert past is not None
        self.steps, self.updates, self.seconds = (checkpoint[key] for key in ("steps", "updates", "seconds"))
        self.parts = learner_state.used_parts(checkpoint)
        self.report.finished = checkpoint.get("finished", False)
        checkpoint["optimizer_states"] = []
        if self._curriculum:
            self._curriculum.load_state_dict(checkpoint["curriculum"])
            self.stage = self._curriculum.stage + 1
        before, now = len(checkpoint.get("learners", ())), self.trainer.world_size * self._learners
        restore = learner_state.Restore(past.folder, past.is_trusted, is_whole=before == now)
        own = self.runner.visit(lambda learner, index: restore(learner, first + index))
        notes = [note for rank in self._gather(own) for learner in rank for note in learner]
        if before != now:
            cause = (
                f"The run had {before} workers or ranks, and now has {now}"
                if before
                else "Format 1 saved no more"
            )
            notes.append(
                f"{cause}: the agent and its optimisers go on, and episodes and any buffer start anew."
            )
        for note in dict.fromkeys(notes) if self.trainer.is_global_zero else ():
            notice(note)
        self._show_model()

    def _is_stopping(self) -> bool:
        self.watchdog.feed()
        # Ranks that may stop in mid-chunk have to agree after each segment, which only slow ones can afford.
        return bool(self.own_signal) and (self._is_slow or self.trainer.world_size == 1)

    def _all_agree(self, is_ready: bool) -> bool:
        return all(self._gather(is_ready)) if self._is_slow else is_ready

    def _average(self, tensor: torch.Tensor) -> None:
        torch.distributed.all_reduce(tensor)
        tensor /= self.trainer.world_size

    def _gather(self, share: Any) -> list[Any]:
        shares = [share] * self.trainer.world_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, share)
        return shares


def _start_from(setup: Setup, learner: Learner, index: int) -> None:
    start = read_start(str(setup.recipe.run.init_from))
    learner.load_agent_state(fitted(setup, start["agent"], learner.agent_state()))
