"""Translates between an environment's Gymnasium spaces and the arrays that learners see.

All that is not an image is flattened into one float32 vector, "observation". Each image becomes a
uint8 array [height, width, channels]: "pixels", then "pixels_1" and so on. An environment that forbids
some actions adds "action_mask". Beside this joined view, the parts of a Dict or a Tuple can keep their own
names, shapes and types, as "observation_NAME". Text is in the vector as hashed words. Of a set the vector
has only the size, and its elements are always such a part.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from rlplug.contracts.action_layout import ActionLayout
from rlplug.contracts.space_checks import check_part
from rlplug.contracts.space_data import space_from_data, space_to_data
from rlplug.contracts.space_parts import Array as Array
from rlplug.contracts.space_parts import (
    HashedText,
    PaddedSet,
    Path,
    as_numbers,
    at,
    choices_of,
    dotted_name,
    leaves_of,
    part_name,
    pruned,
    stack,
)
from rlplug.system.errors import UserError, suggest

Arrays = dict[str, Array]

MIN_IMAGE_SIDE = 36  # the least that the usual stacks of strided convolutions accept
LARGEST = 1e30
LONGEST_ONE_HOT = 1024


class Field(NamedTuple):
    """The shape and type of one array, for one environment."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3


class Spaces:
    """What one environment observes and accepts."""

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        frame_stack: int = 1,
        masked: bool = False,
        *,
        largest_set: int = 32,
        is_compact: bool = False,
    ) -> None:
        self.leaves = [(path, as_numbers(leaf, largest_set)) for path, leaf in leaves_of(observation_space)]
        """Each space within the observation's, with the keys that lead to it. Text and sets are Boxes."""
        if any(isinstance(leaf, HashedText) for _, leaf in self.leaves):  # a package's own may not pickle
            observation_space = space_from_data(space_to_data(observation_space))
        self.observation_space = observation_space
        self.action_space = action_space
        self.frame_stack = frame_stack
        """Promises that an image's channels are this many frames, oldest first, which shift by one a step."""
        self.largest_set, self.is_compact = largest_set, is_compact
        """If compact, the vector has a large Discrete as its index, for networks that read it as a part."""
        leaves = dict(self.leaves)
        self.paths = dict(zip(_unique_keys(list(leaves)), leaves, strict=True))
        """The path of each leaf, by a key such as "observation_NAME"."""
        self.sets = [key for key, path in self.paths.items() if isinstance(leaves[path], PaddedSet)]
        self.parts: dict[str, Field] = {}
        """After `keep_parts`: the leaves that are not images, as the environment gives them."""
        self.can_keep_parts = True
        self.optional: set[Path] | None = None
        """After `for_acting`: the parts that may be missing."""
        self.before_transforms: Spaces | None = None
        self.groups: dict[str, Spaces] = {}
        """With several agents: those of each group that learns. These are then the first group's."""
        images = [path for path, leaf in self.leaves if _is_image(leaf)]
        self._images = {f"pixels_{index}" if index else "pixels": path for index, path in enumerate(images)}
        self.spans: dict[Path, slice] = {}
        """The columns of the vector that each other leaf has."""
        self._one_hots: dict[Path, tuple[Array, Array, Array]] = {}
        size = 0
        for path, leaf in self.leaves:
            is_one_number = isinstance(leaf, PaddedSet) or (is_compact and is_large_discrete(leaf))
            if path not in images:
                self.spans[path] = slice(size, size := size + (1 if is_one_number else gym.flatdim(leaf)))
            if isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
                starts, counts = choices_of(leaf)
                self._one_hots[path] = starts, counts, self.spans[path].start + counts.cumsum() - counts

        self._lone_choice = None
        if isinstance(observation_space, gym.Discrete) and not is_compact:
            self._lone_choice = int(observation_space.start), int(observation_space.n)
        self._is_one_vector = isinstance(observation_space, gym.Box) and not images
        self.observations: dict[str, Field] = {}
        """The arrays that stand for an observation."""
        if self.spans:
            self.observations["observation"] = Field((size,), np.float32)
        for key, path in self._images.items():
            self.observations[key] = Field(channels_last(leaves[path].low).shape, np.uint8)
        ranges = {key: _pixel_range(leaves[path]) for key, path in self._images.items()}
        self.pixel_ranges = {key: it for key, it in ranges.items() if {*it[0]} != {0} or {*it[1]} != {255}}
        """What 0 and 1 stand for in each channel of an image, where that is not 0 and 255."""
        self._has_doubles = any(leaves[path].dtype == np.float64 for path in self.spans)
        self.origin: Array | None = None
        """Subtracted from the vector before it becomes float32, where that would round its changes away."""
        self.state_names: Sequence[str] | None = None
        self.action_names: Sequence[str] | None = None
        """Where states and actions are numbered by their place in a file, which may change."""

        self.actions = actions = ActionLayout(action_space)
        self.action_kind, self.has_bounded_actions = actions.kind, actions.is_bounded
        self.action_counts = actions.counts
        """The number of choices in each discrete part of an action."""
        self.action = Field(actions.shape, actions.dtype)

        self.masked = masked
        self.fields = dict(self.observations)
        """The arrays that an environment gives for each step: the observation's, and any mask."""
        if masked:
            self.fields["action_mask"] = Field(actions.mask_shape, np.bool_)
        if self.sets:
            self.keep_parts()

    def __str__(self) -> str:
        return f"observations {self.observation_space} with actions {self.action_space}"

    @property
    def raw(self) -> "Spaces":
        """The environment's own spaces, before any of `env.transforms`."""
        return self.before_transforms or self

    @property
    def action_middle(self) -> Array:
        return self.actions.middle.reshape(self.action_space.shape or -1)

    @property
    def action_radius(self) -> Array:
        return self.actions.radius.reshape(self.action_space.shape or -1)

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    def keep_parts(self) -> None:
        """From now on `encode` gives each part too. Torch has few operations for wide unsigned types."""
        for key, (path, leaf) in zip(self.paths, self.leaves, strict=True):
            if path in self.spans and not isinstance(leaf, HashedText):
                kind = np.int64 if leaf.dtype.kind == "u" and leaf.dtype.itemsize > 1 else leaf.dtype.type
                self.parts = self.parts | {key: Field(leaf.shape, kind)}
        self.fields = self.fields | self.parts

    def changed(self, space: Any = None, **changes: Any) -> "Spaces":
        """With some of the leaves as the observation's `space`, or with other keyword arguments."""
        own: Any = {"largest_set": self.largest_set, "is_compact": self.is_compact} | changes
        space = self.observation_space if space is None else space
        new = Spaces(space, self.action_space, self.frame_stack, self.masked, **own)
        for key in ("actions", "can_keep_parts", "before_transforms", "state_names", "action_names"):
            setattr(new, key, getattr(self, key))
        if self.origin is not None and new.spans:
            own_origins = (
                self.origin[self.spans[path]][: it.stop - it.start] for path, it in new.spans.items()
            )
            new.origin = np.concatenate(list(own_origins))
        if self.parts:
            new.keep_parts()
        return new

    def only(self, names: Sequence[str] | None) -> "Spaces":
        """With just the parts that have these dotted names, or are within them. None stands for all."""
        if names is None:
            return self
        within = {
            path: [dotted_name(path[:n]) for n in range(bool(path), len(path) + 1)] for path, _ in self.leaves
        }
        known = list(dict.fromkeys(name for own in within.values() for name in own))
        for name in names:
            if name not in known:
                raise UserError(f"the observation has no part {name!r}. {suggest(name, known, listed=40)}")
        return self.changed(pruned(self.observation_space, [it for it in within if {*within[it]} & {*names}]))

    def for_acting(self, reads: Sequence[str] | None) -> "Spaces":
        """A policy takes sets of any size, and does without the parts that it does not read."""
        lenient, needed = (
            copy(self),
            {it[:n] for it, _ in self.only(reads).leaves for n in range(len(it) + 1)},
        )
        lenient.optional = {it[:n] for it, _ in self.leaves for n in range(len(it) + 1)} - needed
        return lenient

    def encode(self, observations: Any) -> Arrays:
        """One raw observation for each environment, as new arrays with the environments in front."""
        if self._is_one_vector and not self.parts:
            vectors = self._single_precision(observations)
            shape = len(observations), *self.observations["observation"].shape
            return {"observation": vectors if vectors.shape == shape else vectors.reshape(shape)}
        if self._lone_choice and len(observations) <= 32 and not self.parts and self.origin is None:
            first, count = self._lone_choice
            if all(type(it) in (int, np.int64) and 0 <= it - first < count for it in observations):
                vectors = np.zeros((len(observations), count), np.float32)
                for row, it in enumerate(observations):
                    vectors[row, it - first] = 1
                return {"observation": vectors}
        return self.join(self.gather(lambda path: [at(it, path) for it in observations]))

    def encode_batch(self, batch: Any) -> Arrays:
        """The same for a vector environment's form, in which each part has the rows."""
        return self.encode(batch) if self._is_one_vector else self.join(self.gather(lambda it: at(batch, it)))

    def gather(self, column: Callable[[Path], Any]) -> dict[Path, Array]:
        """An array for each leaf, from a function that gives its raw values."""
        parts = {}
        for path, leaf in self.leaves:
            try:
                values = column(path)
            except LookupError:
                if path in (self.optional or ()):
                    continue
                raise
            if isinstance(leaf, PaddedSet):
                parts[path] = leaf.encode(values, may_grow=self.optional is not None)
            else:
                parts[path] = leaf.encode(values) if isinstance(leaf, HashedText) else stack(values)
        count = len(next(iter(parts.values())))
        for path, leaf in self.leaves if self.optional else ():
            parts.setdefault(path, np.zeros((count, *leaf.shape), leaf.dtype) + getattr(leaf, "start", 0))
        return parts

    def join(self, parts: Mapping[Path, Array]) -> Arrays:
        """From what `gather` gives."""
        count, arrays = len(parts[self.leaves[0][0]]), {}
        for key, path in self._images.items():
            arrays[key] = np.array(channels_last(parts[path], 1), np.uint8, order="C")
            if arrays[key].shape != (count, *self.observations[key].shape):
                raise ValueError(f"An observation does not have the shape of {self.observation_space}")
        if self.spans:
            is_precise = self._has_doubles or self.origin is not None
            vectors = np.zeros((count, *self.observations["observation"].shape), "f8" if is_precise else "f4")
            for path, span in self.spans.items():
                self._fill(vectors, path, span, parts[path])
            arrays["observation"] = self._single_precision(vectors) if is_precise else vectors
        for key, field in self.parts.items():
            part = np.array(parts[self.paths[key]], field.dtype)
            arrays[key] = part if key in self.sets else part.reshape(count, *field.shape)
        return arrays

    def _fill(self, vectors: Array, path: Path, span: slice, part: Array) -> None:
        count, width = len(vectors), span.stop - span.start
        if path in self._one_hots:
            starts, counts, columns = self._one_hots[path]
            indices = part.reshape(count, len(starts)).astype(np.int64) - starts
            if (indices.view(np.uint64) >= counts).any():
                raise ValueError(f"{part_name(path)} is not in {at(self.observation_space, path)}")
            if width == 1 < counts[0]:
                vectors[:, span] = indices
            else:
                vectors[np.arange(count)[:, None], columns + indices] = 1
        elif self.sets and any(self.paths[key] == path for key in self.sets):
            vectors[:, span.start] = part[..., 0].sum(1)
        else:
            vectors[:, span] = part.reshape(count, width)

    def check(self, observation: Any) -> list[str]:
        """Raises a `ValueError` that names the part which does not fit. Gives those out of bounds."""
        optional = {part_name(path, "the observation") for path in self.optional or ()}
        return list(check_part(self.observation_space, observation, "the observation", optional))

    def image_key(self, path: Path) -> str | None:
        return next((key for key, own in self._images.items() if own == path), None)

    def image_layout(self, path: Path) -> tuple[str, Array] | None:
        """If this leaf is an image: its array's key, and for each element its index in the flat raw image."""
        shape, key = at(self.observation_space, path).shape, self.image_key(path)
        return (key, channels_last(np.arange(np.prod(shape)).reshape(shape))) if key else None

    def encode_mask(self, mask: Any) -> Array:
        return self.actions.encode_mask(mask)

    def decode(self, actions: Array) -> list[Any]:
        """What `env.step` accepts, for each row. Continuous actions go from [-1, 1] to their bounds."""
        return self.actions.decode(actions)

    def differences(self, saved: "Spaces") -> list[str]:
        """Why an agent that was trained on `saved` would misread these. The order of names is no reason."""
        if self.groups or saved.groups:
            return list(_name_changes("group", self.groups, saved.groups)) or [
                f"in the group {name}, {it}"
                for name, own in self.groups.items()
                for it in own.differences(saved.groups[name])
            ]
        now = {part_name(path): leaf for path, leaf in self.leaves}
        before = {
            part_name(path): leaf
            for path, leaf in saved.leaves
            if part_name(path) in now or path not in (saved.optional or ())
        }
        found: list[str] = []
        for what, names in (("state", "state_names"), ("action", "action_names")):
            if getattr(self, names) and getattr(saved, names):
                found += _name_changes(what, getattr(self, names), getattr(saved, names))
        if found:
            return found
        found += _name_changes("part", now, before)
        for name in now:
            if name in before and _kind(now[name]) != _kind(before[name]):
                found.append(f"its {name} is {now[name]}, not {before[name]}")
        if self.action_space != saved.action_space:
            found.append(f"its actions are {self.action_space}, not {saved.action_space}")
        return found

    def follow(self, saved: "Spaces") -> None:
        """Takes on the order and the scales of spaces that it has no `differences` from."""
        own = {key: vars(self)[key] for key in ("frame_stack", "masked", "can_keep_parts")}
        own |= {key: vars(saved)[key] or vars(self)[key] for key in ("state_names", "action_names")}
        mask = {key: field for key, field in self.fields.items() if key == "action_mask"}
        vars(self).update(vars(saved), fields=saved.observations | saved.parts | mask, **own)

    def to_data(self) -> dict[str, Any]:
        """Plain data from which `from_data` rebuilds these spaces with no environment at hand."""
        scale = [self.actions.middle.tolist(), self.actions.radius.tolist()]
        return {
            "observation": space_to_data(self.observation_space),
            "action": space_to_data(self.action_space),
            "masked": self.masked,
            "keeps_parts": bool(self.parts),
            "before_transforms": self.before_transforms and self.before_transforms.to_data(),
            "pixel_ranges": self.pixel_ranges,
            "action_scale": scale if scale[0] else None,
            "largest_set": self.largest_set,
            "is_compact": self.is_compact,
            "groups": {name: it.to_data() for name, it in self.groups.items()},
            "origin": None if self.origin is None else self.origin.tolist(),
            "names": json.dumps([self.state_names, self.action_names]),  # torch is slow to load long lists
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Spaces":
        both = space_from_data(data["observation"]), space_from_data(data["action"])
        spaces = cls(
            *both, **{key: data[key] for key in ("masked", "largest_set", "is_compact") if key in data}
        )
        if data.get("keeps_parts"):
            spaces.keep_parts()
        if data.get("before_transforms"):
            spaces.before_transforms = cls.from_data(data["before_transforms"])
        spaces.groups = {name: cls.from_data(it) for name, it in data.get("groups", {}).items()}
        spaces.pixel_ranges = data.get("pixel_ranges", spaces.pixel_ranges)
        if data.get("action_scale") is not None:
            spaces.actions.middle, spaces.actions.radius = map(np.ravel, data["action_scale"])
        spaces.origin = None if data.get("origin") is None else np.array(data["origin"])
        spaces.state_names, spaces.action_names = json.loads(data.get("names", "[null, null]"))
        return spaces

    def _single_precision(self, vectors: Any) -> Array:
        if self.origin is None and not self._has_doubles:
            return np.array(vectors, np.float32)
        doubles = np.array(vectors, np.float64)
        if self.origin is not None:
            doubles = doubles.reshape(len(doubles), len(self.origin)) - self.origin
        if np.vdot(doubles, doubles) > LARGEST**2:  # what is finite must stay so
            doubles = np.where(np.isfinite(doubles), doubles.clip(-LARGEST, LARGEST), doubles)
        return doubles.astype(np.float32)


def is_large_discrete(leaf: Any) -> bool:
    return isinstance(leaf, gym.Discrete) and bool(leaf.n > LONGEST_ONE_HOT)


def _unique_keys(paths: list[tuple[Any, ...]]) -> list[str]:
    keys = [re.sub(r"\W", "_", "_".join(map(str, ["observation", *(path or ["whole"])]))) for path in paths]
    return [key if keys.count(key) == 1 else f"{key}_{index}" for index, key in enumerate(keys)]


def channels_last(image: Any, rows: int = 0) -> Any:
    """For an array or a tensor. `rows` counts the dimensions in front of each image."""
    move = np.moveaxis if isinstance(image, np.ndarray) else type(image).movedim
    if image.ndim <= rows + 2:
        return image[..., None]
    # The shorter end is the channels. A further axis in front is a stack of frames.
    if image.shape[-3] <= image.shape[-1]:
        image = move(image, -3, -1)
    if image.ndim == rows + 4:
        image = move(image, rows, -2)
    return image.reshape(*image.shape[: rows + 2], -1)


def _is_image(space: Any) -> bool:
    return (
        isinstance(space, gym.Box)
        and space.dtype == np.uint8
        and 2 <= len(space.shape) <= 4
        and min(channels_last(space.low).shape[:2]) >= MIN_IMAGE_SIDE
    )


def _pixel_range(image: gym.Box) -> list[list[int]]:
    """The lowest and the highest value of each channel."""
    return [channels_last(image.low).min((0, 1)).tolist(), channels_last(image.high).max((0, 1)).tolist()]


def _kind(leaf: Any) -> tuple[Any, ...]:
    """What of a part of an observation its encoding depends on. A vector's bounds are not among that."""
    if isinstance(leaf, PaddedSet):
        return "set", [(path, _kind(it)) for path, it in leaves_of(leaf.sequence.feature_space)]
    if isinstance(leaf, gym.Box):
        return leaf.shape, _is_image(leaf) and _pixel_range(leaf)
    return (space_to_data(leaf) | {"dtype": None},)


def _name_changes(what: str, now: Iterable[Any], before: Iterable[Any]) -> Iterator[str]:
    now, before = dict.fromkeys(now), dict.fromkeys(before)
    for verb, own, others in (("lacks the", before, now), ("has the new", now, before)):
        if names := [name for name in own if name not in others]:
            yield f"it {verb} {what} {', '.join(map(repr, names[:5]))}{' and more' * (len(names) > 5)}"
