"""The Lightning callbacks and loggers that a recipe names, and what they expect of a Trainer."""

from typing import TYPE_CHECKING, Any

from rlplug.recipe.tables import TrainerSettings
from rlplug.runs.plain_data import pack
from rlplug.system.console import notice
from rlplug.system.errors import TrainingError
from rlplug.system.named import Maker, find_named

if TYPE_CHECKING:
    from lightning.pytorch import Callback

BASES = {"callbacks": "lightning.pytorch.callbacks:Callback", "logger": "lightning.pytorch.loggers:Logger"}


def find_extras(settings: TrainerSettings, key: str) -> list[Maker]:
    """The classes under `trainer.KEY`, each with its arguments."""
    return [find_named(table, BASES[key], f"trainer.{key}") for table in settings.extras(key)]


def drop_unreadable_states(callbacks: "list[Callback]", checkpoint: dict[str, Any]) -> None:
    """State that only pickle can hold would make the whole checkpoint unreadable."""
    states = checkpoint.get("callbacks", {})
    for key in {callback.state_key for callback in callbacks} & states.keys():
        try:
            pack(states[key])
        except TrainingError:
            del states[key]
            notice(f"The state of {key} is not saved: it is more than tensors and plain Python data.")
