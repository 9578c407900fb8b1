"""Gives the Lightning callbacks that a recipe names what they expect of a Trainer."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from rlplug.console import notice
from rlplug.errors import TrainingError
from rlplug.plain_data import pack
from rlplug.training.callbacks import ChunkCallback
from rlplug.training.module import Training


class Extras(ChunkCallback):
    """Each evaluation counts as a validation, which is when such callbacks act."""

    def __init__(self, callbacks: list[Callback]) -> None:
        self.callbacks = callbacks
        self._homeless = [it for it in callbacks if isinstance(it, ModelCheckpoint) and it.dirpath is None]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for callback in self._homeless:
            callback.dirpath = str((pl_module.folder / "checkpoints" / "lightning").resolve())

    def validate(self, training: Training) -> None:
        for hook in ("on_validation_start", "on_validation_end") if training.eval_return is not None else ():
            for callback in self.callbacks:
                getattr(callback, hook)(training.trainer, training)

    def after_chunk(self, training: Training) -> None:
        trainer = training.trainer
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(trainer.should_stop, all=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """State that only pickle can hold would make the whole checkpoint unreadable."""
        states = checkpoint.get("callbacks", {})
        for key in {callback.state_key for callback in self.callbacks} & states.keys():
            try:
                pack(states[key])
            except TrainingError:
                del states[key]
                notice(f"The state of {key} is not saved: it is more than tensors and plain Python data.")
