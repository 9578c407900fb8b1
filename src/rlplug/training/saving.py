"""The run folder and its latest checkpoint."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rlplug.runs import run_folder
from rlplug.runs.checkpoints import read_checkpoint, write_checkpoint
from rlplug.runs.learner_state import drop_unused_parts, used_parts
from rlplug.system.errors import TrainingError
from rlplug.system.files import write_text
from rlplug.system.secrets import shareable
from rlplug.training.csv_logger import MetricsCSV
from rlplug.training.module import Training


class Folder:
    """Makes the run folder or, for a resumed run, takes it back to its checkpoint."""

    def __init__(self, out: Path | None, starts_over: bool, stack: ExitStack, loggers: list[Logger]) -> None:
        self._starts_over, self._stack, self._loggers = starts_over, stack, loggers
        self.shown = out
        """Its path as the user gave it."""
        self._path: Path | None = None
        self._identity: os.stat_result | None = None

    def open(self, training: Training) -> None:
        trainer, recipe, path = training.trainer, training.recipe, self.shown
        if trainer.is_global_zero:
            if not training.is_resuming:
                label = f"{recipe.algorithm.name}-{recipe.env.settings.id}"
                self.shown = path = run_folder.create(path, label, self._stack, self._starts_over)
                training.job.history["users_files"] = [it.name for it in path.iterdir()]
            assert path is not None
            path = path.absolute()  # an environment may change the current folder
            metrics = MetricsCSV(path, training.steps)
            training.folder, self._path, self._identity = path, path, path.stat()
            (path / "summary.json").unlink(missing_ok=True)
            write_text(path / "recipe.toml", recipe.to_toml())
            # A save that was killed may have left blocks of a future that will now not happen.
            drop_unused_parts(path, training.parts)
            goes_on: Any = {"purge_step": training.steps + 1} if training.is_resuming else {}
            events = TensorBoardLogger(path, "", "tensorboard", default_hp_metric=False, **goes_on)
            trainer.loggers = [metrics, events, *self._loggers]
            for logger in self._loggers:
                logger.log_hyperparams({name: shareable(name, it) for name, it in recipe.tables().items()})
        training.folder = trainer.strategy.broadcast(path)

    def require_in_place(self, training: Training) -> None:
        path, identity = self._path, self._identity
        if path and identity and not (path.exists() and os.path.samestat(path.stat(), identity)):
            training.folder = None  # whatever is there now is not this run's
            raise TrainingError(
                f"The run folder {self.shown} was moved, renamed or deleted while the run trained. "
                "`rlplug resume` goes on from its last checkpoint, wherever the folder is now."
            )


class LatestCheckpoint:
    def __init__(self) -> None:
        self._saved_at = 0.0

    def start(self, training: Training) -> None:
        """A run has a checkpoint before it has any result, so no resume need ever start over."""
        self._saved_at = training.seconds
        if not training.is_resuming:
            training.save_latest()

    def save_if_due(self, training: Training) -> None:
        minutes, past = training.recipe.run.checkpoint_minutes, training.job.resumes
        is_due = training.seconds - self._saved_at >= 60 * minutes
        if is_due or training.trainer.should_stop or (training.is_resuming and past and past.is_changed):
            for logger in training.trainer.loggers:
                logger.save()  # no row that the checkpoint counts on may be lost after it
            training.save_latest()
            self._saved_at = training.seconds


class StreamingCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer builds the file in memory, and moves it from another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), checkpoint)
        if "learners" in checkpoint:
            drop_unused_parts(Path(path).parents[1], used_parts(checkpoint))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
