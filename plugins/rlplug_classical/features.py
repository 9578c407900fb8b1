"""Features are sparse: for each observation, the indices of `width` of them and their values."""

from abc import ABC, abstractmethod
from itertools import product
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug import Array, Spaces, Spreadsheet, TransitionTable, UserError, import_named, suggest
from rlplug_classical.spreadsheets import folded

KEY = "algorithm.features"
MAX_FEATURES = 2**24
MAX_DENSE = 2**14


class States:
    """Numbers the observations of a discrete space. The number is a linear function of the flat vector."""

    def __init__(self, parts: list[tuple[range, bool]]) -> None:
        """Each part has its values, and whether the vector shows them one-hot."""
        self.ranges = [values for values, _ in parts]
        self.count = prod(map(len, self.ranges))
        coefficients, self._offset, stride = [], 0, self.count
        for values, is_one_hot in parts:
            stride //= len(values)
            coefficients.append(
                stride * (np.arange(len(values), dtype=np.float64) if is_one_hot else np.ones(1))
            )
            self._offset -= 0 if is_one_hot else stride * values.start
        self._coefficients = np.concatenate(coefficients)

    @classmethod
    def of(cls, spaces: Spaces) -> "States | None":
        """None if they are not discrete, or too many for a table."""
        parts: list[tuple[range, bool]] = []
        for _, leaf in spaces.leaves:
            if isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
                sizes = np.ravel(leaf.n if isinstance(leaf, gym.Discrete) else leaf.nvec).tolist()
                parts += [
                    (range(low, low + size), True)
                    for low, size in zip(np.ravel(leaf.start).tolist(), sizes, strict=True)
                ]
            elif isinstance(leaf, gym.MultiBinary):
                parts += [(range(2), False)] * prod(leaf.shape)
            elif (
                leaf.dtype.kind in "iub"
                and prod(np.ravel(1.0 + leaf.high - leaf.low).tolist()) <= MAX_FEATURES
            ):
                parts += [
                    (range(int(low), int(high) + 1), False)
                    for low, high in zip(leaf.low.flat, leaf.high.flat, strict=True)
                ]
            else:
                return None
        return cls(parts) if prod(len(values) for values, _ in parts) <= MAX_FEATURES else None

    def number(self, vectors: Array) -> Array:
        numbers = (vectors @ self._coefficients).astype(np.int64) + self._offset
        if not 0 <= min(listed := numbers.tolist()) <= max(listed) < self.count:  # kernels check no bounds
            raise ValueError("An observation is outside the bounds of its space")
        return numbers

    def names(self, table: TransitionTable | None) -> list[str]:
        if table is not None and table.state_names is not None:
            return list(table.state_names)
        return [" ".join(map(str, values)) for values in product(*self.ranges)]


class Features(ABC):
    """They take state numbers [batch] if `of_states`, and else vectors [batch, dimensions]."""

    size: int
    width: int
    lr_scale = 1.0
    of_states: bool

    @abstractmethod
    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """Indices and values, each [batch, width]."""

    def _dense(self, values: Array) -> tuple[Array, Array]:
        return np.tile(np.arange(self.size), (len(values), 1)), np.ascontiguousarray(values, np.float64)


class OneHot(Features):
    width, of_states = 1, True

    def __init__(self, states: int) -> None:
        self.size = states

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        return inputs.reshape(-1, 1), np.ones((len(inputs), 1))


class Matrix(Features):
    """A row for each state. It is saved with the agent."""

    of_states = True

    def __init__(self, rows: Array) -> None:
        self.rows, self.size, self.width = rows, rows.shape[1], rows.shape[1]

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        return self._dense(self.rows[inputs])


class Function(Features):
    of_states = False

    def __init__(self, function: Any, example: Array) -> None:
        self.function = function
        self.size = self.width = np.size(function(example))

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        return self._dense(np.reshape([self.function(vector) for vector in inputs], (len(inputs), self.size)))


class Tiles(Features):
    """Each grid is shifted by odd multiples of a tile's share, as Miller and Glanz (1996) advise."""

    of_states = False

    def __init__(self, bounds: Array, tilings: int, tiles: int) -> None:
        each = (tiles + 1) ** len(bounds)
        self.size, self.width, self.lr_scale = tilings * each, tilings, 1 / tilings
        _require_size(self.size, MAX_FEATURES, "algorithm.tiles")
        self.bounds, self.tiles = bounds, tiles
        self._shifts = np.outer(np.arange(tilings), 2 * np.arange(len(bounds)) + 1) % tilings / tilings
        self._strides, self._firsts = (tiles + 1) ** np.arange(len(bounds)), each * np.arange(tilings)

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        cells = (_in_unit_box(inputs, self.bounds)[:, None] * self.tiles + self._shifts).astype(np.int64)
        return cells @ self._strides + self._firsts, np.ones((len(inputs), self.width))


class Fourier(Features):
    """Cosines of every combination of frequencies (Konidaris et al., 2011)."""

    of_states = False

    def __init__(self, bounds: Array, order: int) -> None:
        self.size = self.width = (order + 1) ** len(bounds)
        _require_size(self.size, MAX_DENSE, "algorithm.fourier_order")
        self.bounds, self.lr_scale = bounds, 1 / self.size
        self._frequencies = np.pi * np.array(list(product(range(order + 1), repeat=len(bounds)))).T

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        return self._dense(np.cos(_in_unit_box(inputs, self.bounds) @ self._frequencies))


def _in_unit_box(vectors: Array, bounds: Array) -> Array:
    # Unlike `clip`, these two leave no NaN, which would become a wild index.
    return np.fmin(np.fmax((vectors - bounds[:, 0]) / (bounds[:, 1] - bounds[:, 0]), 0), 1)


def _require_size(size: int, limit: int, key: str) -> None:
    if size > limit:
        raise UserError(f"gives {size:.3g} features in these dimensions, and the limit is {limit:,}", key)


def make_features(
    settings: Any, spaces: Spaces, table: TransitionTable | None, is_saved: bool = False
) -> Features:
    """With `is_saved`, a `Matrix` is left empty for a checkpoint to fill."""
    given = getattr(settings, "features", "table")
    if spaces.has_images:
        raise UserError("takes no images. Use an algorithm with a network.", "algorithm.name")
    name, states = given.lower(), States.of(spaces)
    if name == "tiles" or (name == "auto" and states is None):
        return Tiles(_bounds(settings, spaces), settings.tilings, settings.tiles)
    if name == "fourier":
        return Fourier(_bounds(settings, spaces), settings.fourier_order)
    is_function = ":" in name and not name.endswith(".csv")
    if is_function and states is None:
        return Function(_import(given), np.zeros(spaces.observations["observation"].shape, np.float32))
    names = ("auto", "table", "tiles", "fourier", "environment")
    if not (is_function or name in names or name.endswith(".csv")):
        raise UserError(
            f"{given!r} is no kind of feature, .csv file or function. {suggest(name, names)}", KEY
        )
    if states is None:
        raise UserError(
            f"needs discrete observations, of up to {MAX_FEATURES:,} states, not {spaces.observation_space}",
            KEY,
        )
    if name in ("auto", "table"):
        return OneHot(states.count)
    if is_saved:
        return Matrix(np.zeros((states.count, 0)))
    if is_function:
        return Matrix(
            np.array(list(map(_import(given), range(states.count))), np.float64).reshape(states.count, -1)
        )
    if name != "environment":
        return Matrix(_read_matrix(given, states.names(table), table))
    if table is None or table.features is None:
        raise UserError("this environment has no features of its own", KEY)
    return Matrix(table.features)


def _bounds(settings: Any, spaces: Spaces) -> Array:
    flat: Any = gym.flatten_space(spaces.observation_space)
    bounds = np.array(settings.bounds or np.column_stack([flat.low, flat.high]), np.float64)
    if len(bounds) != len(flat.low) or not (abs(bounds) < 1e30).all() or (bounds[:, 0] >= bounds[:, 1]).any():
        raise UserError(
            f"should have a finite [low, high] for each of the {len(flat.low)} dimensions of {flat}",
            "algorithm.bounds",
        )
    return bounds


def _import(name: str) -> Any:
    try:
        return import_named(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import {name!r}: {error}", KEY) from error


def _read_matrix(path: str, names: list[str], table: TransitionTable | None) -> Array:
    """The first column names the state. A terminal state needs no row."""
    numbers = {folded(name): state for state, name in enumerate(names)}
    sheet = Spreadsheet(path, lambda cells: len(cells) > 1, KEY)
    matrix = np.zeros((len(names), len(sheet.header) - 1))
    for where, (name, *cells) in sheet:
        if (state := numbers.pop(folded(name), None)) is None:
            raise UserError(f"{where}: no state is named {name!r}, or it has an earlier row", KEY)
        matrix[state] = [sheet.number(cell, "a feature", where) for cell in cells]
    is_needed = np.ones(len(names), bool) if table is None else ~table.is_terminal
    if (missing := next((state for state in numbers.values() if is_needed[state]), None)) is not None:
        raise UserError(f"{path} has no row for state {names[missing]!r}", KEY)
    return matrix
