"""All that a run does besides learning, in the order in which it is done."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from rlplug.training.metrics import Metrics
from rlplug.training.module import Training
from rlplug.training.named_callbacks import drop_unreadable_states
from rlplug.training.progress import ProgressDisplay
from rlplug.training.saving import Folder, LatestCheckpoint
from rlplug.training.scoring import Evaluation


class Bookkeeping(Callback):
    """It comes after the callbacks that the recipe names, and so sees what they did to the model."""

    def __init__(
        self, folder: Folder, evaluation: Evaluation, named: list[Callback], progress: ProgressDisplay | None
    ) -> None:
        self.folder, self.evaluation, self.named, self.progress = folder, evaluation, named, progress
        self.metrics, self.latest = Metrics(), LatestCheckpoint()
        self._homeless = [it for it in named if isinstance(it, ModelCheckpoint) and it.dirpath is None]
        self._stateful: dict[str, Any] = {"Evaluation": evaluation, "Metrics": self.metrics}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.should_stop:
            return
        self.evaluation.open(pl_module)  # if this fails, it should leave no folder behind
        self.folder.open(pl_module)
        for callback in self._homeless:
            callback.dirpath = str((pl_module.folder / "checkpoints" / "lightning").resolve())

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.take_in_changes()
        self.evaluation.drop_outdated_best(pl_module)
        self.latest.start(pl_module)
        if self.progress:
            self.progress.start(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        training: Training = pl_module
        training.take_in_changes()
        self.folder.require_in_place(training)
        scores = self.evaluation.run_if_due(training)
        if self.metrics.add_chunk(training, scores, self.evaluation.is_owed):
            if self.named:
                trainer.callback_metrics.update(self.metrics.as_tensors(training, scores))
                self._validate(training, bool(scores))
            self.metrics.write_row(training, scores)
        if self.named:
            trainer.should_stop = trainer.strategy.reduce_boolean_decision(trainer.should_stop, all=False)
        self.latest.save_if_due(training)
        if self.progress:
            self.progress.show(training, scores.get("return"))
        training.is_resuming = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        drop_unreadable_states(self.named, checkpoint)
        checkpoint["callbacks"] |= {name: it.state_dict() for name, it in self._stateful.items()}
        checkpoint["owes_evaluation"] = self.evaluation.is_owed

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        for name in self._stateful.keys() & checkpoint["callbacks"].keys():
            self._stateful[name].load_state_dict(checkpoint["callbacks"][name])
        self.evaluation.is_owed = checkpoint.get("owes_evaluation", False)

    def _validate(self, training: Training, has_evaluated: bool) -> None:
        """Each evaluation counts as a validation, which is when Lightning's own callbacks act."""
        if has_evaluated:
            for callback in self.named:
                callback.on_validation_start(training.trainer, training)
            for callback in self.named:
                callback.on_validation_end(training.trainer, training)
            training.take_in_changes()
