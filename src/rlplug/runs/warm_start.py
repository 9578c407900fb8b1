"""What a new run takes from the run that `run.init_from` names."""

from pathlib import Path
from typing import Any

from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.runs.checkpoints import find_checkpoint, read_checkpoint
from rlplug.system.errors import UserError


def read_start(run_or_checkpoint: str) -> dict[str, Any]:
    path = Path(run_or_checkpoint).expanduser()
    try:
        return read_checkpoint(path if path.is_file() else find_checkpoint(path, None))
    except UserError as error:
        raise UserError(str(error), "run.init_from") from error


def inherit_normalizers(draft: Draft, recipe: Recipe, start: dict[str, Any]) -> None:
    """The agent's weights expect inputs and values in the units that it was trained with."""
    origin = draft.origin("run.init_from")
    for table, key, is_used in (
        ("algorithm", "normalize_rewards", hasattr(recipe.algorithm.settings, "normalize_rewards")),
        ("network", "normalize", "network" in recipe.algorithm.entry.plugin.defaults),  # type: ignore[attr-defined]
    ):
        if is_used and key in start["recipe"].get(table, {}):
            is_chosen = key in draft.tables.get(table, {})
            if not is_chosen or (table == "network" and draft.origin("network.normalize") != origin):
                draft.override(f"{table}.{key}", start["recipe"][table][key], origin)


def fitted(state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """An agent's state, for one that may differ in `normalize_rewards`, which leaves its policy as it is."""
    scale = {key: state.get(key, value) for key, value in own.items() if key.startswith("reward_scale.")}
    return {key: value for key, value in state.items() if not key.startswith("reward_scale.")} | scale
