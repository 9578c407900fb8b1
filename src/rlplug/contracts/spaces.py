"""Translates between an environment's Gymnasium spaces and the arrays that learners see.

All that is not an image is flattened into one float32 vector, "observation". Each image becomes a
uint8 array [height, width, channels]: "pixels", then "pixels_1" and so on. An environment that forbids
some actions adds "action_mask". Beside this joined view, the parts of a Dict or a Tuple can keep their own
names, shapes and types, as "observation_NAME".
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import NDArray

from rlplug.contracts.settings import ActionKind
from rlplug.contracts.space_checks import check_part
from rlplug.contracts.space_data import space_from_data, space_to_data
from rlplug.system.errors import UserError

Array = NDArray[Any]
Arrays = dict[str, Array]

MIN_IMAGE_SIDE = 36  # the least that the usual stacks of strided convolutions accept
LARGEST = 1e30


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
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.frame_stack = frame_stack
        """Promises that an image's channels are this many frames, oldest first, which shift by one a step."""
        self.leaves = leaves = list(_leaves(observation_space, ()))
        """Each space within the observation's, with the keys that lead to it."""
        self.paths = dict(zip(_unique_keys([path for path, _ in leaves]), dict(leaves), strict=True))
        """The path of each leaf, by a key such as "observation_NAME"."""
        self.parts: dict[str, Field] = {}
        """After `keep_parts`: the leaves that are not images, as the environment gives them."""
        self.before_transforms: Spaces | None = None
        self._vectors = [(path, leaf) for path, leaf in leaves if not _is_image(leaf)]
        images = [path for path, leaf in leaves if _is_image(leaf)]
        self._images = {f"pixels_{index}" if index else "pixels": path for index, path in enumerate(images)}

        self._is_one_vector = isinstance(observation_space, gym.Box) and not images
        self.observations: dict[str, Field] = {}
        """The arrays that stand for an observation."""
        if self._vectors:
            size = sum(gym.flatdim(leaf) for _, leaf in self._vectors)
            self.observations["observation"] = Field((size,), np.float32)
        for key, path in self._images.items():
            self.observations[key] = Field(_channels_last(_at(observation_space, path).low).shape, np.uint8)
        ranges = {key: _pixel_range(_at(observation_space, path)) for key, path in self._images.items()}
        self.pixel_ranges = {key: it for key, it in ranges.items() if {*it[0]} != {0} or {*it[1]} != {255}}
        """What 0 and 1 stand for in each channel of an image, where that is not 0 and 255."""
        self._has_doubles = any(leaf.dtype == np.float64 for _, leaf in self._vectors)
        self.origin: Array | None = None
        """Subtracted from the vector before it becomes float32, where that would round its changes away."""
        self.state_names: Sequence[str] | None = None
        self.action_names: Sequence[str] | None = None
        """Where states and actions are numbered by their place in a file, which may change."""

        self.action_kind: ActionKind
        self.has_bounded_actions = True
        self.action_counts: tuple[int, ...] = ()
        """The number of choices in each part of a discrete action."""
        if isinstance(action_space, gym.Discrete):
            self.action_kind, self.action_counts = "discrete", (int(action_space.n),)
            self.action, self._first_action = Field((), np.int64), int(action_space.start)
        elif isinstance(action_space, gym.MultiDiscrete | gym.MultiBinary):
            counts = getattr(action_space, "nvec", np.full(action_space.shape, 2))
            self.action_kind, self.action_counts = "multi-discrete", tuple(counts.ravel().tolist())
            self.action = Field((counts.size,), np.int64)
        elif isinstance(action_space, gym.Box):
            self.action_kind = "continuous"
            self.action = Field((action_space.low.size,), np.float32)
            self.action_middle, self.action_radius, self.has_bounded_actions = _action_scale(action_space)
        else:
            raise UserError(
                f"its action space is {action_space}. "
                "rlplug takes Discrete, MultiDiscrete, MultiBinary or Box."
            )

        self.masked = masked
        self.fields = dict(self.observations)
        """The arrays that an environment gives for each step: the observation's, and any mask."""
        if masked:
            counts = self.action_counts
            shape = counts if self.action_kind == "discrete" else (len(counts), max(counts))
            self.fields["action_mask"] = Field(shape, np.bool_)

    def __str__(self) -> str:
        return f"observations {self.observation_space} with actions {self.action_space}"

    @property
    def raw(self) -> "Spaces":
        """The environment's own spaces, before any of `env.transforms`."""
        return self.before_transforms or self

    def keep_parts(self) -> None:
        """From now on `encode` gives each part too. Torch has few operations for wide unsigned types."""
        leaves = dict(self._vectors)
        for key, path in self.paths.items():
            if (leaf := leaves.get(path)) is not None:
                kind = np.int64 if leaf.dtype.kind == "u" and leaf.dtype.itemsize > 1 else leaf.dtype.type
                self.parts = self.parts | {key: Field(leaf.shape, kind)}
        self.fields = self.fields | self.parts

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    def encode(self, observations: list[Any]) -> Arrays:
        """One raw observation for each environment, as new arrays with the environments in front."""
        space, count = self.observation_space, len(observations)
        if self._is_one_vector and not self.parts:
            vectors = self._single_precision(observations)
            shape = count, *self.observations["observation"].shape
            return {"observation": vectors if vectors.shape == shape else vectors.reshape(shape)}
        arrays = {
            key: np.array([_channels_last(np.asarray(_at(raw, path))) for raw in observations], np.uint8)
            for key, path in self._images.items()
        }
        if self._vectors:
            rows = [
                np.concatenate([_flatten(leaf, _at(raw, path)) for path, leaf in self._vectors])
                for raw in observations
            ]
            arrays["observation"] = self._single_precision(rows)
        for key, field in self.observations.items():
            if arrays[key].shape[1:] != field.shape:
                raise ValueError(f"An observation does not have the shape of {space}")
        for key, field in self.parts.items():
            rows = [np.asarray(_at(raw, self.paths[key])).reshape(field.shape) for raw in observations]
            arrays[key] = np.array(rows, field.dtype)
        return arrays

    def check(self, observation: Any) -> list[str]:
        """Raises a `ValueError` that names the part which does not fit. Gives those out of bounds."""
        return list(check_part(self.observation_space, observation, "the observation"))

    def image_layout(self, path: tuple[Any, ...]) -> tuple[str, Array] | None:
        """If this leaf is an image: its array's key, and for each element its index in the flat raw image."""
        shape = _at(self.observation_space, path).shape
        keys = [key for key, own in self._images.items() if own == path]
        return (keys[0], _channels_last(np.arange(np.prod(shape)).reshape(shape))) if keys else None

    def encode_mask(self, mask: Any) -> Array:
        """The allowed actions as [actions] or, padded with false, as [parts, choices].

        `mask` has a truth value for each choice of each part, in one list or in a list for each part.
        """
        counts = self.action_counts
        if not counts:
            raise ValueError(f"A mask needs discrete actions, not {self.action_space}")
        is_nested = isinstance(mask, list | tuple) and mask and np.ndim(mask[0])
        flat = np.concatenate([np.ravel(part) for part in mask]) if is_nested else np.ravel(mask)
        exists = np.arange(max(counts)) < np.array(counts)[:, None]
        if flat.size not in (sum(counts), exists.size) or not ((flat == 0) | (flat == 1)).all():
            raise ValueError(f"A mask needs {sum(counts)} entries that are each true or false, not {mask!r}")
        allowed = exists.copy()
        allowed[exists] = flat if flat.size == sum(counts) else flat[exists.ravel()]
        if not allowed.any(1).all():
            raise ValueError(f"A mask needs at least one true entry for each choice to be made, not {mask!r}")
        return allowed[0] if self.action_kind == "discrete" else allowed

    def decode(self, actions: Array) -> list[Any]:
        """What `env.step` accepts, for each row. Continuous actions go from [-1, 1] to their bounds."""
        space: Any = self.action_space
        if self.action_kind == "discrete":
            return (actions + self._first_action if self._first_action else actions).tolist()
        shaped = actions.reshape(len(actions), *space.shape)
        if self.action_kind == "multi-discrete":
            shaped = shaped + getattr(space, "start", 0)
        else:
            shaped = np.minimum(
                np.maximum(self.action_middle + self.action_radius * shaped, space.low), space.high
            )
            if space.dtype.kind != "f":
                shaped = shaped.round()
        shaped = shaped.astype(space.dtype)
        return [shaped[row, ...] for row in range(len(shaped))]

    def differences(self, saved: "Spaces") -> list[str]:
        """Why an agent that was trained on `saved` would misread these. The order of names is no reason."""
        now, before = ({part_name(path): leaf for path, leaf in it.leaves} for it in (self, saved))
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
        own = {key: vars(self)[key] for key in ("frame_stack", "masked")}
        own |= {key: vars(saved)[key] or vars(self)[key] for key in ("state_names", "action_names")}
        mask = {key: field for key, field in self.fields.items() if key == "action_mask"}
        vars(self).update(vars(saved), fields=saved.observations | saved.parts | mask, **own)

    def to_data(self) -> dict[str, Any]:
        """Plain data from which `from_data` rebuilds these spaces with no environment at hand."""
        is_continuous = self.action_kind == "continuous"
        return {
            "observation": space_to_data(self.observation_space),
            "action": space_to_data(self.action_space),
            "masked": self.masked,
            "keeps_parts": bool(self.parts),
            "before_transforms": self.before_transforms and self.before_transforms.to_data(),
            "pixel_ranges": self.pixel_ranges,
            "action_scale": [self.action_middle.tolist(), self.action_radius.tolist()]
            if is_continuous
            else None,
            "origin": None if self.origin is None else self.origin.tolist(),
            "names": json.dumps([self.state_names, self.action_names]),  # torch is slow to load long lists
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Spaces":
        both = space_from_data(data["observation"]), space_from_data(data["action"])
        spaces = cls(*both, masked=data.get("masked", False))
        if data.get("keeps_parts"):
            spaces.keep_parts()
        if data.get("before_transforms"):
            spaces.before_transforms = cls.from_data(data["before_transforms"])
        spaces.pixel_ranges = data.get("pixel_ranges", spaces.pixel_ranges)
        if data.get("action_scale") is not None:
            spaces.action_middle, spaces.action_radius = map(np.array, data["action_scale"])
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


def _leaves(space: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key in space.keys() if isinstance(space, gym.Dict) else range(len(space)):
            yield from _leaves(_at(space, (key,)), (*path, key))
    elif isinstance(space, gym.Box | gym.Discrete | gym.MultiDiscrete | gym.MultiBinary):
        yield path, space
    else:
        raise UserError(
            f"its observation space holds {space}. rlplug takes Box, Discrete, MultiDiscrete, MultiBinary, "
            "and Dicts or Tuples of them."
        )


def _unique_keys(paths: list[tuple[Any, ...]]) -> list[str]:
    keys = [re.sub(r"\W", "_", "_".join(map(str, ["observation", *(path or ["whole"])]))) for path in paths]
    return [key if keys.count(key) == 1 else f"{key}_{index}" for index, key in enumerate(keys)]


def _at(nested: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def _flatten(space: Any, value: Any) -> Array:
    # Gymnasium's `flatten` would mark a wrong entry for a value outside the space, and is slow.
    if isinstance(space, gym.Discrete):
        index = (value if type(value) is int else int(np.asarray(value).item())) - int(space.start)
        if not 0 <= index < space.n:
            raise ValueError(f"{value} is not in {space}")
        one_hot = np.zeros(space.n, np.float32)
        one_hot[index] = 1
        return one_hot
    if isinstance(space, gym.MultiDiscrete):
        value = np.asarray(value).astype(np.int64).reshape(space.shape)
        if ((value < space.start) | (value >= space.start + space.nvec)).any():
            raise ValueError(f"{value} is not in {space}")
    return np.ravel(value) if isinstance(space, gym.Box) else np.asarray(gym.flatten(space, value))


def _channels_last(image: Array) -> Array:
    if image.ndim == 2:
        return image[..., None]
    # The shorter end is the channels. A further axis in front is a stack of frames.
    if image.shape[-3] <= image.shape[-1]:
        image = np.moveaxis(image, -3, -1)
    if image.ndim == 4:
        image = np.moveaxis(image, 0, -2)
    return image.reshape(*image.shape[:2], -1)


def _is_image(space: Any) -> bool:
    return (
        isinstance(space, gym.Box)
        and space.dtype == np.uint8
        and 2 <= len(space.shape) <= 4
        and min(_channels_last(space.low).shape[:2]) >= MIN_IMAGE_SIDE
    )


def _action_scale(box: gym.Box) -> tuple[Array, Array, bool]:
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


def _pixel_range(image: gym.Box) -> list[list[int]]:
    """The lowest and the highest value of each channel."""
    return [_channels_last(image.low).min((0, 1)).tolist(), _channels_last(image.high).max((0, 1)).tolist()]


def _kind(leaf: Any) -> tuple[Any, ...]:
    """What of a part of an observation its encoding depends on. A vector's bounds are not among that."""
    if isinstance(leaf, gym.Box):
        return leaf.shape, _is_image(leaf) and _pixel_range(leaf)
    return (space_to_data(leaf) | {"dtype": None},)


def _name_changes(what: str, now: Iterable[Any], before: Iterable[Any]) -> Iterator[str]:
    now, before = dict.fromkeys(now), dict.fromkeys(before)
    for verb, own, others in (("lacks the", before, now), ("has the new", now, before)):
        if names := [name for name in own if name not in others]:
            yield f"it {verb} {what} {', '.join(map(repr, names[:5]))}{' and more' * (len(names) > 5)}"


def part_name(path: tuple[Any, ...]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)
