"""Translates between an environment's Gymnasium spaces and the arrays that learners see.

All that is not an image is flattened into one float32 vector, "observation". Each image becomes a
uint8 array [height, width, channels]: "pixels", then "pixels_1" and so on. An environment that forbids
some actions adds "action_mask".
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import NDArray

from rlplug.errors import UserError
from rlplug.plugin import ActionKind

Array = NDArray[Any]
Arrays = dict[str, Array]

MIN_IMAGE_SIDE = 36  # the least that the usual stacks of strided convolutions accept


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
            bounded = action_space.bounded_below & action_space.bounded_above
            low, high = np.where(bounded, action_space.low, -1.0), np.where(bounded, action_space.high, 1.0)
            self.action_middle, self.action_radius = high / 2 + low / 2, high / 2 - low / 2
            # Bounds near the largest float mean "unbounded", and are no scale to act on.
            self.has_bounded_actions = bool((bounded & (self.action_radius <= 1e30)).all())
            self.action_radius = np.where(self.action_radius > 1e30, 1.0, self.action_radius)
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
    def has_images(self) -> bool:
        return bool(self._images)

    def encode(self, observations: list[Any]) -> Arrays:
        """One raw observation for each environment, as new arrays with the environments in front."""
        space, count = self.observation_space, len(observations)
        if self._is_one_vector:
            vectors = np.array(observations, np.float32)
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
            arrays["observation"] = np.array(rows, dtype=np.float32)
        for key, field in self.observations.items():
            if arrays[key].shape[1:] != field.shape:
                raise ValueError(f"An observation does not have the shape of {space}")
        return arrays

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

    def to_data(self) -> dict[str, Any]:
        """Plain data from which `from_data` rebuilds these spaces with no environment at hand."""
        spaces = {"observation": _to_data(self.observation_space), "action": _to_data(self.action_space)}
        return spaces | {"masked": self.masked}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Spaces":
        spaces = _from_data(data["observation"]), _from_data(data["action"])
        return cls(*spaces, masked=data.get("masked", False))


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
    return np.asarray(gym.flatten(space, value))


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


def _to_data(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.Dict):
        return {"type": "Dict", "spaces": {key: _to_data(inner) for key, inner in space.items()}}
    if isinstance(space, gym.Tuple):
        return {"type": "Tuple", "spaces": [_to_data(inner) for inner in space]}
    if isinstance(space, gym.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = space.dtype.name
    if isinstance(space, gym.Box):
        low, high = (
            (side.flat[0] if (side == side.flat[0]).all() else side).tolist()
            for side in (space.low, space.high)
        )
        return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}
    if isinstance(space, gym.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    return {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}


def _from_data(data: dict[str, Any]) -> gym.Space[Any]:
    match data["type"]:
        case "Dict":
            # A list of pairs keeps its order, which fixes the layout of the flat vector.
            return gym.Dict([(key, _from_data(inner)) for key, inner in data["spaces"].items()])
        case "Tuple":
            return gym.Tuple(map(_from_data, data["spaces"]))
        case "MultiBinary":
            return gym.MultiBinary(data["n"])
        case "Box":
            low, high = (np.full(data["shape"], data[side], data["dtype"]) for side in ("low", "high"))
            return gym.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return gym.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
    return gym.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
