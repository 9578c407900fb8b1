"""How an action, whatever its parts, is one array: first every choice, then every continuous number."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug.contracts.settings import ActionKind
from rlplug.contracts.space_parts import NUMERIC, Array, Path, at, choices_of, leaves_of, nest, stack
from rlplug.system.errors import UserError


class ActionLayout:
    """A choice is an index from 0. A continuous number's range [-1, 1] stands for its bounds."""

    def __init__(self, space: Any) -> None:
        self.space, leaves = space, list(leaves_of(space))
        if not leaves or not all(isinstance(leaf, NUMERIC) for _, leaf in leaves):
            raise UserError(
                f"its action space is {space}. rlplug takes Discrete, MultiDiscrete, MultiBinary, Box, "
                "and Dicts or Tuples of them."
            )
        self.is_nested = leaves[0][0] != ()
        self.parts: list[tuple[Path, Any, slice]] = []
        """Each with its columns."""
        end = 0
        for path, leaf in sorted(leaves, key=lambda it: isinstance(it[1], gym.Box)):
            self.parts.append((path, leaf, slice(end, end := end + prod(leaf.shape))))
        boxes = [leaf for _, leaf in leaves if isinstance(leaf, gym.Box)]
        choices = [choices_of(leaf) for _, leaf in leaves if not isinstance(leaf, gym.Box)]
        self.starts = _joined([it[0] for it in choices]).astype(np.int64)
        self.counts: tuple[int, ...] = tuple(_joined([it[1] for it in choices]).astype(int).tolist())
        self.low, self.high = _joined([it.low for it in boxes]), _joined([it.high for it in boxes])
        scales = list(map(_scale, boxes))
        self.middle, self.radius = _joined([it[0] for it in scales]), _joined([it[1] for it in scales])
        self.is_bounded = all(it[2] for it in scales)
        self.kind: ActionKind = "mixed" if boxes and choices else "continuous" if boxes else "multi-discrete"
        self.shape: tuple[int, ...] = (end,)
        if isinstance(space, gym.Discrete):
            self.kind, self.shape = "discrete", ()
        self.dtype = np.float32 if boxes else np.int64
        self.mask_shape = (
            self.counts if self.kind == "discrete" else (len(self.counts), max(self.counts, default=0))
        )

    def decode(self, actions: Array) -> list[Any]:
        """What `env.step` accepts, for each row."""
        if self.kind == "discrete":
            return (actions + self.starts if self.starts[0] else actions).tolist()
        parts = self.decode_parts(actions)
        if not self.is_nested:
            return [parts[()][row, ...] for row in range(len(actions))]
        rows = {
            path: parts[path].tolist() if isinstance(leaf, gym.Discrete) else [it[...] for it in parts[path]]
            for path, leaf, _ in self.parts
        }
        return [nest(self.space, {path: it[row] for path, it in rows.items()}) for row in range(len(actions))]

    def decode_batch(self, actions: Array) -> Any:
        """What a vector environment's `step` accepts."""
        return nest(self.space, self.decode_parts(actions))

    def decode_parts(self, actions: Array) -> dict[Path, Array]:
        flat, first, parts = actions.reshape(len(actions), prod(self.shape)), len(self.counts), {}
        if len(self.low):
            amounts = np.minimum(np.maximum(self.middle + self.radius * flat[:, first:], self.low), self.high)
        for path, leaf, span in self.parts:
            if isinstance(leaf, gym.Box):
                part = amounts[:, span.start - first : span.stop - first]
                part = part if leaf.dtype.kind == "f" else part.round()  # type: ignore[union-attr]
            else:
                part = flat[:, span] + self.starts[span]
            parts[path] = part.reshape(len(flat), *leaf.shape).astype(leaf.dtype)
        return parts

    def encode(self, actions: list[Any]) -> Array:
        return self.encode_parts({path: stack([at(it, path) for it in actions]) for path, *_ in self.parts})

    def encode_parts(self, parts: Mapping[Path, Any]) -> Array:
        """Raises `ValueError` for what is no action. A number may be beyond its bounds."""
        columns = [
            np.reshape(parts[path], (len(parts[path]), it.stop - it.start)) for path, _, it in self.parts
        ]
        flat, first = np.concatenate(columns, 1, dtype=np.float64, casting="unsafe"), len(self.counts)
        choices = flat[:, :first] = flat[:, :first] - self.starts
        if (
            not np.isfinite(flat).all()
            or ((choices % 1 != 0) | (choices < 0) | (choices >= self.counts)).any()
        ):
            raise ValueError(f"it is no action in {self.space}")
        flat[:, first:] = (flat[:, first:] - self.middle) / np.where(self.radius > 0, self.radius, 1)
        return flat.astype(self.dtype).reshape(len(flat), *self.shape)

    def draw(self, count: int, mask: Array | None = None, generator: Any = np.random) -> Array:
        """Uniform over the allowed choices, and over the range that counts as -1 to 1."""
        if mask is None:
            choices = (generator.random((count, len(self.counts))) * self.counts).astype(np.int64)
        else:
            choices = np.where(mask, generator.random(mask.shape), -1).argmax(-1)
        return self._array(choices, 2 * generator.random((count, len(self.low))) - 1)

    def first(self, count: int, mask: Array | None = None) -> Array:
        """The first allowed choices, and the middle of each range."""
        choices = np.zeros((count, len(self.counts))) if mask is None else mask.argmax(-1)
        return self._array(choices, np.zeros((count, len(self.low))))

    def encode_mask(self, mask: Any) -> Array:
        """The allowed actions as [actions] or, padded with false, as [parts, choices].

        `mask` has a truth value for each choice of each part: in one list, in a list for each part, or
        nested as the action is, with None or nothing for a part that allows all.
        """
        counts = self.counts
        if not counts:
            raise ValueError(f"A mask needs discrete actions, not {self.space}")
        flat, exists = self._flat_mask(mask), np.arange(max(counts)) < np.array(counts)[:, None]
        if flat.size not in (sum(counts), exists.size) or not ((flat == 0) | (flat == 1)).all():
            raise ValueError(f"A mask needs {sum(counts)} entries that are each true or false, not {mask!r}")
        allowed = exists.copy()
        allowed[exists] = flat if flat.size == sum(counts) else flat[exists.ravel()]
        if not allowed.any(1).all():
            raise ValueError(f"A mask needs at least one true entry for each choice to be made, not {mask!r}")
        return allowed[0] if self.kind == "discrete" else allowed

    def encode_masks(self, masks: Any) -> Array:
        """One for each row. An array is taken whole, if nothing is wrong with it."""
        if isinstance(masks, np.ndarray) and masks.shape[1:] == self.mask_shape and len({*self.counts}) == 1:
            allowed = masks == 1
            if (allowed | (masks == 0)).all() and allowed.any(-1).all():
                return allowed
        return np.array([self.encode_mask(it) for it in masks], bool).reshape(-1, *self.mask_shape)

    def _flat_mask(self, mask: Any) -> Array:
        is_list = isinstance(mask, list | tuple) and any(it is None or np.iterable(it) for it in mask)
        is_like_space = is_list and isinstance(self.space, gym.Tuple) and len(mask) == len(self.space)
        if not (is_like_space or (isinstance(mask, Mapping) and isinstance(self.space, gym.Dict))):
            return np.concatenate([np.ravel(part) for part in mask]) if is_list else np.ravel(mask)
        if isinstance(mask, Mapping) and (unknown := mask.keys() - self.space.keys()):
            raise ValueError(f"A mask names {unknown.pop()!r}, which is no part of {self.space}")
        lists = []
        for path, leaf, span in self.parts:
            own = mask
            for key in path:
                own = own.get(key) if isinstance(own, Mapping) else None if own is None else own[key]
            if not isinstance(leaf, gym.Box):
                lists.append(np.ones(sum(self.counts[span])) if own is None else np.hstack(own))
        return np.concatenate(lists)

    def _array(self, choices: Array, amounts: Array) -> Array:
        joined = np.concatenate([choices.reshape(len(choices), len(self.counts)), amounts], 1)
        return joined.astype(self.dtype).reshape(len(joined), *self.shape)


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def _scale(box: gym.Box) -> tuple[Array, Array, bool]:
    """The middle and the radius of what [-1, 1] stands for, and whether every bound is finite.

    Bounds near the largest number of their type mean "unbounded". With one bound the radius is 1, and the
    middle is as near to 0 as leaves that much room.
    """
    far = 1e30 if box.dtype.kind == "f" else 2**31 - 2  # type: ignore[union-attr]
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    low, high = np.where(low < -far, -np.inf, low), np.where(high > far, np.inf, high)
    has_both = np.isfinite(high - low)
    nearest = np.minimum(np.maximum(0, low + 1), high - 1)
    low, high = np.where(has_both, low, nearest - 1), np.where(has_both, high, nearest + 1)
    return high / 2 + low / 2, high / 2 - low / 2, bool(has_both.all())
