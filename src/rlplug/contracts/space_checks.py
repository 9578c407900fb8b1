"""Says how a raw observation fails to fit its space."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


def check_part(space: Any, value: Any, where: str) -> Iterator[str]:
    """Yields the parts that are beyond the bounds of their `Box`, which many environments overstep."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or space.keys() - value.keys():
            raise ValueError(f"{where} should be a dict with {list(space)}, not {reprlib.repr(value)}.")
        for key, inner in space.items():
            yield from check_part(inner, value[key], f"{where}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise ValueError(f"{where} should be a tuple of {len(space)} values, not {reprlib.repr(value)}.")
        for index, inner in enumerate(space):
            yield from check_part(inner, value[index], f"{where}[{index}]")
    elif isinstance(space, spaces.Box):
        array = _numbers(space, value, where)
        rounded = array.astype(space.dtype, copy=False) if space.dtype.kind == "f" else array  # type: ignore[union-attr]
        if ((rounded < space.low) | (rounded > space.high)).any():
            if space.dtype == np.uint8 and not 0 <= array.min() <= array.max() <= 255:
                raise ValueError(f"{where} has values that no byte can hold, and its space is {space}.")
            yield where
    elif not space.contains(_numbers(space, value, where).astype(np.int64).astype(space.dtype)):
        raise ValueError(f"{where} is {reprlib.repr(value)}, which is not in its space, {space}.")


def _numbers(space: Any, value: Any, where: str) -> Any:
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{where} should be numbers from {space}, not {reprlib.repr(value)}.")
    if array.shape != space.shape and array.squeeze().shape != tuple(it for it in space.shape if it != 1):
        raise ValueError(f"{where} has the shape {array.shape}, and its space is {space}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{where} has a value that is NaN or infinite: {reprlib.repr(value)}.")
    if array.dtype.kind == "f" and space.dtype.kind != "f" and (array % 1).any():
        raise ValueError(f"{where} has fractions, and its space is {space}, which holds whole numbers.")
    return array.reshape(space.shape)
