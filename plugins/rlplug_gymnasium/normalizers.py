"""Finds a normaliser with running statistics, however deep in an environment it is."""

from collections.abc import Iterator
from typing import Any

from rlplug import UserError

NORMALIZERS = {"NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2", "VecNormalize"}
# By name, since neither TorchRL nor Stable-Baselines3 need have been imported.
HOLDERS = {"Env", "VectorEnv", "VecEnv", "EnvBase", "Transform"}


def refuse_normalizers(env: Any, key: str) -> None:
    for part in _parts(env):
        is_frozen = not vars(part).get("_update_running_mean", True) or vars(part).get("frozen")
        if (names := _class_names(part) & NORMALIZERS) and not is_frozen:
            raise UserError(
                f"{names.pop()} keeps its statistics in each copy, so a saved agent would lack them and "
                "scores would be wrong. Remove it, and set network.normalize or algorithm.normalize_rewards.",
                key,
            )


def _class_names(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def _parts(env: Any) -> Iterator[Any]:
    """The environment, and all environments, wrappers and transforms that it holds."""
    pending, seen = [env], {id(env)}
    while pending:
        yield (part := pending.pop())
        held = list(vars(part).values())
        for container in (it for it in held if isinstance(it, list | tuple | dict) and len(it) <= 1000):
            held += container.values() if isinstance(container, dict) else container
            if len(held) > 10_000:  # data, and no longer parts
                break
        for value in held:
            if id(value) not in seen and _class_names(value) & (HOLDERS | {"ModuleList"}):
                seen.add(id(value))
                pending.append(value)
