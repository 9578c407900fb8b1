"""The run folder and its latest checkpoint."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rlplug import run_folder
from rlplug.learner_state import drop_unused_parts, used_parts
from rlplug.training.callbacks import ChunkCallback
from rlplug.training.csv_logger import MetricsCSV
from rlplug.training.module import Training


class Folder(Callback):
    """Makes the run folder or, for a resumed run, takes it back to its checkpoint."""

    def __init__(self, out: Path | None, starts_over: bool, stack: ExitStack, loggers: list[Logger]) -> None:
        self._out, self._starts_over, self._stack, self._loggers = out, starts_over, stack, loggers

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        recipe, path = pl_module.recipe, self._out
        if trainer.is_global_zero:
            if not pl_module.is_resuming:
                label = f"{recipe.algorithm.name}-{recipe.env.settings.id}"
                path = run_folder.create(path, label, self._stack, self._starts_over)
            assert path is not None
            pl_module.folder = path
            (path / "summary.json").unlink(missing_ok=True)
            if self._starts_over:
                pl_module.checkpoint("best").unlink(missing_ok=True)
            run_folder.write_text(path / "recipe.toml", recipe.to_toml())
            # A save that was killed may have left blocks of a future that will now not happen.
            drop_unused_parts(path, pl_module.parts)
            goes_on = (
                {"purge_step": pl_module.steps + 1} if pl_module.is_resuming or self._starts_over else {}
            )
            events = TensorBoardLogger(
                path, name="", version="tensorboard", default_hp_metric=False, **goes_on
            )  # type: ignore[arg-type]
            trainer.loggers = [MetricsCSV(path / "metrics.csv", pl_module.steps), events, *self._loggers]
            for logger in self._loggers:
                logger.log_hyperparams(recipe.tables())
        pl_module.folder = trainer.strategy.broadcast(path)


class LatestCheckpoint(ChunkCallback):
    def __init__(self) -> None:
        self._saved_at = -math.inf

    def after_chunk(self, training: Training) -> None:
        minutes, past = training.recipe.run.checkpoint_minutes, training.job.resumes
        if self._saved_at == -math.inf:
            self._saved_at = training.seconds if past else 0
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
        run_folder.write_checkpoint(Path(path), checkpoint)
        if "learners" in checkpoint:
            drop_unused_parts(Path(path).parents[1], used_parts(checkpoint))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return run_folder.read_checkpoint(Path(path))
