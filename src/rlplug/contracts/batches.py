"""Reads the batches of raw observations that users hand to an agent."""

from typing import Any

import numpy as np

from rlplug.contracts.space_parts import HashedText, PaddedSet, at, part_name
from rlplug.contracts.spaces import Arrays, Spaces


def is_one_observation(spaces: Spaces, given: Any) -> bool:
    """A batch of one counts as a batch."""
    if isinstance(given, str):
        return True
    try:
        spaces.check(given)
    except ValueError:
        return False
    plain = [it for it in spaces.leaves if not isinstance(it[1], HashedText | PaddedSet)]
    needed = [(path, leaf) for path, leaf in plain if path not in (spaces.optional or ())]
    return not needed or any(np.ndim(at(given, path)) <= len(leaf.shape) for path, leaf in needed)


def encode_many(spaces: Spaces, batch: Any) -> Arrays:
    """From a list of observations, or from one whose parts each have the rows. Raises `ValueError`."""
    is_list = isinstance(batch, list | np.ndarray)

    def column(path: tuple[Any, ...]) -> Any:
        return [at(it, path) for it in batch] if is_list and path else at(batch, path)

    try:
        parts = spaces.gather(column)
        for path, leaf in spaces.leaves:
            _check(part_name(path), leaf, parts[path])
        return spaces.join(parts)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Expected a batch of observations from {spaces.observation_space}: {cause}"
        ) from None


def _check(name: str, leaf: Any, rows: Any) -> None:
    sides = [[side for side in shape if side != 1] for shape in (rows.shape[1:], leaf.shape)]
    if not rows.ndim or (len(rows) and sides[0] != sides[1] and not isinstance(leaf, PaddedSet)):
        raise ValueError(f"{name} has the shape {rows.shape}, and not a row of {leaf.shape} for each")
    if rows.dtype.kind not in "biuf" or (rows.dtype.kind == "f" and not np.isfinite(rows).all()):
        raise ValueError(f"{name} should be finite numbers")
    if rows.dtype.kind == "f" and leaf.dtype.kind != "f" and (rows % 1).any():
        raise ValueError(f"{name} should be whole numbers")
    if leaf.dtype == np.uint8 and rows.dtype != np.uint8 and ((rows < 0) | (rows > 255)).any():
        raise ValueError(f"{name} has values that no byte can hold")
