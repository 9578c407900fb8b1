"""The parts of a nested space, and arrays of fixed size for those that are text or sets."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from rlplug.system.errors import TrainingError, UserError

Array = NDArray[Any]
Path = tuple[Any, ...]
"""The keys that lead to a part. It is () where the whole is no Dict or Tuple."""

NUMERIC = gym.Box | gym.Discrete | gym.MultiDiscrete | gym.MultiBinary
TEXT_BUCKETS = 256


def leaves_of(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key in space.keys() if isinstance(space, gym.Dict) else range(len(space)):
            yield from leaves_of(at(space, (key,)), (*path, key))
    else:
        yield path, space


def at(nested: Any, path: Path) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def nest(space: Any, parts: Mapping[Path, Any], path: Path = ()) -> Any:
    """The parts in the dicts and tuples that `space` has them in."""
    if isinstance(space, gym.Dict):
        return {key: nest(inner, parts, (*path, key)) for key, inner in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(nest(inner, parts, (*path, index)) for index, inner in enumerate(space))
    return parts[path]


def pruned(space: Any, kept: Sequence[Path], path: Path = ()) -> Any:
    """Only these leaves. A Tuple becomes a Dict, so that they keep their paths."""
    if path in kept:
        return space
    keys = dict.fromkeys(it[len(path)] for it in kept if it[: len(path)] == path)
    return gym.Dict([(key, pruned(space[key], kept, (*path, key))) for key in keys])


def dotted_name(path: Path) -> str:
    """As recipes and networks know a part."""
    return ".".join(map(str, path)) or "observation"


def part_name(path: Path, whole: str = "observation") -> str:
    return whole + "".join(f"[{key!r}]" for key in path)


def is_text(space: Any) -> bool:
    """`Text`, or a package's own space of strings."""
    return space.dtype is not None and np.dtype(space.dtype).kind == "U"


def choices_of(leaf: Any) -> tuple[Array, Array]:
    """For each number of a part that is no Box: its first value, and how many it has."""
    if isinstance(leaf, gym.MultiBinary):
        return np.zeros(leaf.shape, np.int64).ravel(), np.full(leaf.shape, 2).ravel()
    counts = leaf.n if isinstance(leaf, gym.Discrete) else leaf.nvec
    return np.ravel(leaf.start).astype(np.int64), np.ravel(counts).astype(np.int64)


def stack(values: Any) -> Array:
    try:
        return np.asarray(values)
    except ValueError:  # one environment has given 3.0, and another [3.0]
        return np.array([np.ravel(it) for it in values])


def as_numbers(leaf: Any, largest_set: int) -> Any:
    """The space of the array that stands for a part of an observation."""
    if isinstance(leaf, NUMERIC):
        return leaf
    if is_text(leaf):
        return HashedText()
    if isinstance(leaf, gym.Sequence) and all(
        isinstance(it, NUMERIC) for _, it in leaves_of(leaf.feature_space)
    ):
        return PaddedSet(leaf, largest_set)
    raise UserError(
        f"its observation space holds {leaf}. rlplug takes Box, Discrete, MultiDiscrete, MultiBinary, Text, "
        "a Sequence of the first four, and Dicts or Tuples of them."
    )


class HashedText(gym.Box[Any]):
    """How often each word, and each pair of neighbouring words, occurs (Weinberger et al., 2009)."""

    def __init__(self) -> None:
        super().__init__(0, np.inf, (TEXT_BUCKETS,))

    def encode(self, texts: Any) -> Array:
        return np.array([_word_counts(text) for text in texts], np.float32).reshape(-1, TEXT_BUCKETS)


@lru_cache(maxsize=4096)
def _word_counts(text: str) -> Array:
    if not isinstance(text, str):
        raise TypeError(f"{text!r} is no text")
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    hashes = [zlib.crc32(it.encode(errors="replace")) for it in (*words, *map(" ".join, pairwise(words)))]
    # Two buckets each, so that hardly any two words look alike.
    buckets = [(it >> shift) % TEXT_BUCKETS for it in hashes for shift in (0, 16)]
    return np.bincount(np.array(buckets, np.int64), minlength=TEXT_BUCKETS)


class PaddedSet(gym.Box[Any]):
    """A row for each element: a 1, and then its numbers. The rows after them are zeros."""

    def __init__(self, sequence: gym.Sequence, rows: int) -> None:
        super().__init__(-np.inf, np.inf, (rows, 1 + gym.flatdim(sequence.feature_space)))
        self.sequence = sequence

    def encode(self, sets: Any, may_grow: bool) -> Array:
        lists, (rows, width) = [self._rows(it) for it in sets], self.shape
        largest = max(map(len, lists), default=0)
        if largest > rows and not may_grow:
            raise TrainingError(
                f"An observation holds a set of {largest} elements, and this run has room for {rows}. Start "
                f"a new run with env.largest_set = {2 * largest}, and with run.init_from to keep this agent."
            )
        padded = np.zeros(
            (len(lists), rows if largest <= rows else 1 << largest.bit_length(), width), np.float32
        )
        for row, elements in zip(padded, lists, strict=True):
            row[: len(elements), 0], row[: len(elements), 1:] = 1, elements
        return padded

    def _rows(self, elements: Any) -> Array:
        space = self.sequence.feature_space
        if not isinstance(space, gym.Box):
            elements = [gym.flatten(space, it) for it in elements_of(self.sequence, elements)]
        return np.asarray(elements, np.float32).reshape(len(elements), self.shape[1] - 1)


def elements_of(space: gym.Sequence, value: Any) -> list[Any]:
    is_columns = space.stack and isinstance(space.feature_space, gym.Dict | gym.Tuple)
    return list(iterate(space.stacked_feature_space, value) if is_columns else value)
