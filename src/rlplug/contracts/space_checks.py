"""Says how a raw observation fails to fit its space."""

import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlplug.contracts.space_parts import elements_of, is_text


def check_part(space: Any, value: Any, where: str, optional: Collection[str] = ()) -> Iterator[str]:
    """Yields the parts that are beyond the bounds of their `Box`, which many environments overstep."""
    if isinstance(space, spaces.Dict):
        needed = [key for key in space if f"{where}[{key!r}]" not in optional]
        if not isinstance(value, Mapping) or needed - value.keys():
            raise ValueError(f"{where} should be a dict with {needed}, not {reprlib.repr(value)}.")
        for key in filter(value.__contains__, space):
            yield from check_part(space[key], value[key], f"{where}[{key!r}]", optional)
    elif isinstance(space, spaces.Tuple):
        least = max((at + 1 for at in range(len(space)) if f"{where}[{at}]" not in optional), default=0)
        if not hasattr(value, "__len__") or not least <= len(value) <= len(space):
            raise ValueError(f"{where} should be a tuple of {len(space)} values, not {reprlib.repr(value)}.")
        for index in range(len(value)):
            yield from check_part(space[index], value[index], f"{where}[{index}]", optional)
    elif isinstance(space, spaces.Sequence):
        try:
            elements = elements_of(space, value)
        except (TypeError, LookupError, ValueError):
            raise ValueError(f"{where} should be in {space}, not {reprlib.repr(value)}.") from None
        for index, element in enumerate(elements):
            yield from check_part(space.feature_space, element, f"{where}[{index}]")
    elif is_text(space):
        if not isinstance(value, str):
            raise ValueError(f"{where} should be text, not {reprlib.repr(value)}.")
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
