"""What a new run takes from the run that `run.init_from` names."""

from pathlib import Path
from typing import Any

from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.recipe.setup import Setup
from rlplug.runs.checkpoints import find_checkpoint, read_checkpoint
from rlplug.system.errors import UserError


def read_start(run_or_checkpoint: str) -> dict[str, Any]:
    path = Path(run_or_checkpoint).expanduser()
    try:
        return read_checkpoint(path if path.is_file() else find_checkpoint(path, None))
    except UserError as error:
        raise UserError(str(error), "run.init_from") from error


def inherit_settings(draft: Draft, recipe: Recipe, start: dict[str, Any]) -> None:
    """Those that the agent's weights depend on, where the recipe leaves them out.

    Its normaliser is always needed, unless the line that names the source says otherwise.
    """
    origin, source = draft.origin("run.init_from"), start["recipe"]
    draft.is_cloned = "data" in source and "buffer" not in source
    keys = {"algorithm": recipe.algorithm.settings.agent_keys, "network": ()}
    if draft.is_cloned:  # whose policy does not depend on the rewards' units
        keys["algorithm"] = tuple(it for it in keys["algorithm"] if it != "normalize_rewards")
    if "network" in recipe.algorithm.entry.plugin.defaults and "network" in source:  # type: ignore[attr-defined]
        name = source["network"]["name"]
        is_same_kind = str(draft.tables.get("network", {}).get("name", name)).lower() == name
        keys["network"] = tuple(source["network"]) if is_same_kind else ("normalize",)
        if is_same_kind and recipe.algorithm.settings.has_critic and "critic" in source:
            keys["critic"] = tuple(source["critic"])
    for table, names in keys.items():
        for key in names:
            is_chosen = key in draft.tables.get(table, {})
            is_overruled = key == "normalize" and draft.origin("network.normalize") != origin
            if key in source[table] and (not is_chosen or is_overruled):
                draft.override(f"{table}.{key}", source[table][key], origin)


def fitted(setup: Setup, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """An agent's state, for one that may differ in its algorithm and in `normalize_rewards`."""
    state = setup.recipe.implementation().adapted(setup, state, own)
    scale = {key: state.get(key, value) for key, value in own.items() if key.startswith("reward_scale.")}
    return {key: value for key, value in state.items() if not key.startswith("reward_scale.")} | scale
