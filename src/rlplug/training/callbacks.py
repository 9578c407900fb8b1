"""What happens between chunks: evaluation, metrics, checkpoints and signals."""

import math
import signal
import threading
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rlplug import run_folder
from rlplug.agent import Agent
from rlplug.errors import Stopped
from rlplug.evaluation import Evaluator, info_means
from rlplug.learner import Report
from rlplug.machine import STOP_SIGNALS
from rlplug.training.csv_logger import MetricsCSV
from rlplug.training.module import Training


class ChunkCallback(Callback):
    """A callback with one hook, free of the arguments that mean nothing here."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.after_chunk(pl_module)

    def after_chunk(self, training: Training) -> None: ...


class Folder(Callback):
    """Makes the run folder once the learners are built, so that bad input leaves nothing behind."""

    def __init__(self, out: Path | None) -> None:
        self._out = out
        self.path: Path | None = None
        """None until then, and on every rank but the first."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            recipe = pl_module.recipe
            label = f"{recipe.algorithm.name}-{recipe.env.settings.id}"
            self.path = run_folder.create(self._out, label, recipe.to_toml())
            events = TensorBoardLogger(self.path, name="", version="tensorboard", default_hp_metric=False)
            trainer.loggers = [MetricsCSV(self.path / "metrics.csv"), events]

    def checkpoint(self, name: str) -> Path:
        return run_folder.checkpoint_path(self.path or Path(), name)


class Evaluation(ChunkCallback):
    """Scores the agent on the first rank, keeps the best, and stops the run at its target."""

    def __init__(self, evaluator: Evaluator, agent: Agent | None, folder: Folder) -> None:
        self.evaluator, self.agent, self.folder = evaluator, agent, folder
        self.best = -math.inf

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.evaluator.open()  # if this fails, it should be now and not after hours of training

    def after_chunk(self, training: Training) -> None:
        trainer, recipe = training.trainer, training.recipe
        if training.signal:
            return
        # The last agent needs a score only if there is an earlier one to choose between.
        if training.has_crossed(recipe.evaluation.period) or (trainer.should_stop and self.best > -math.inf):
            mean = trainer.strategy.broadcast(self._score(training) if trainer.is_global_zero else None)
            training.eval_return = mean
            if mean is None or mean < self.best:
                return
            self.best = mean
            if recipe.run.target_return is not None and mean >= recipe.run.target_return:
                trainer.should_stop = True
        elif not trainer.should_stop:
            return
        if trainer.is_global_zero:
            run_folder.write_checkpoint(self.folder.checkpoint("best"), training.packed_agent())

    def _score(self, training: Training) -> float | None:
        def poll() -> None:
            if training.own_signal:
                raise InterruptedError

        assert self.agent is not None
        self.agent.load_state_dict(training.runner.learner.agent_state())
        try:
            return self.evaluator.score(self.agent, training.run_setup.seed("evaluation"), poll).mean
        except InterruptedError:
            return None
        finally:
            if training.recipe.env.settings.single_instance:
                training.runner.learner.restart_episodes()


class Metrics(ChunkCallback):
    """Gives the loggers a row of means for every `run.log_period`, every evaluation and the end."""

    def __init__(self) -> None:
        self._pending = Report()

    def after_chunk(self, training: Training) -> None:
        self._pending = pending = Report.combine([self._pending, training.report])
        is_due = training.has_crossed(training.recipe.run.log_period) or training.trainer.should_stop
        if not is_due and training.eval_return is None:
            return
        row = {"steps": training.steps, "seconds": round(training.seconds, 4), "updates": training.updates}
        row["episodes"] = len(pending.episodes)
        if pending.episodes:
            row["episode_return"] = fmean(episode.score for episode in pending.episodes)
            row["episode_length"] = fmean(episode.length for episode in pending.episodes)
            row |= info_means(pending.episodes)
        if training.eval_return is not None:
            row["eval_return"] = training.eval_return
        row |= {name: total / count for name, (total, count) in pending.metrics.items()}
        for logger in training.trainer.loggers:
            logger.log_metrics(row, step=training.steps)
        self._pending = Report()


class LatestCheckpoint(ChunkCallback):
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._saved_at = 0.0

    def after_chunk(self, training: Training) -> None:
        is_due = training.seconds - self._saved_at >= 60 * training.recipe.run.checkpoint_minutes
        if is_due or training.trainer.should_stop:
            training.trainer.save_checkpoint(self.folder.checkpoint("latest"), weights_only=False)
            self._saved_at = training.seconds


class StreamingCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer builds the file in memory, and moves it from another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        run_folder.write_checkpoint(Path(path), checkpoint)


class Signals(Callback):
    """The first Ctrl-C or SIGTERM ends the run after this chunk; a second Ctrl-C ends it at once.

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
