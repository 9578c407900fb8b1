"""The examples of Sutton and Barto (2018), and random sparse processes."""

from collections.abc import Callable, Iterable
from math import exp, factorial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rlplug import Array, Fraction, TransitionTable

Row = tuple[int, int, int, float, float]
Cell = tuple[int, int]
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}


def _table(
    rows: Iterable[Row], states: int, actions: list[str], start: int | None, **more: Any
) -> TransitionTable:
    """With no `start`, an episode begins in any state that is not terminal."""
    columns = list(zip(*rows, strict=True))
    starts = np.isin(np.arange(states), columns[0] if start is None else start)
    ends = np.zeros(len(columns[0]), bool)
    return TransitionTable.from_columns([*columns, ends], len(actions), starts, action_names=actions, **more)


def _grid(
    shape: Cell, terminal: list[Cell], start: Cell | None, outcome: Callable[[Cell, Cell], tuple[Cell, float]]
) -> TransitionTable:
    """`outcome` takes a cell and the cell that a move aims at, which may be outside."""
    rows = []
    for state, (y, x) in enumerate(np.ndindex(shape)):
        for action, (down, right) in enumerate(MOVES.values()) if (y, x) not in terminal else ():
            cell, reward = outcome((y, x), (y + down, x + right))
            rows.append((state, action, int(np.ravel_multi_index(cell, shape, mode="clip")), 1.0, reward))
    first = None if start is None else start[0] * shape[1] + start[1]
    return _table(rows, shape[0] * shape[1], list(MOVES), first, grid=shape)


def gridworld(size: Annotated[int, Field(ge=2, le=300)] = 4) -> TransitionTable:
    """Example 4.1: each step costs 1 until one of two corners."""
    return _grid((size, size), [(0, 0), (size - 1, size - 1)], None, lambda cell, aim: (aim, -1))


def jump_gridworld() -> TransitionTable:
    """Example 3.5: two cells pay for a jump, and leaving the grid costs 1."""
    jumps = {(0, 1): ((4, 1), 10), (0, 3): ((2, 3), 5)}
    return _grid((5, 5), [], None, lambda cell, aim: jumps.get(cell, (aim, -(min(aim) < 0 or max(aim) > 4))))


def windy_gridworld() -> TransitionTable:
    """Example 6.5."""
    wind = [0, 0, 0, 1, 1, 1, 2, 2, 1, 0]
    return _grid((7, 10), [(3, 7)], (3, 0), lambda cell, aim: ((aim[0] - wind[cell[1]], aim[1]), -1))


def random_walk(
    states: Annotated[int, Field(ge=1, le=100_000)] = 5, left_reward: float = 0
) -> TransitionTable:
    """Examples 6.2 and 7.1. The two ends come on top of `states`, and the right one pays 1."""
    rewards = {0: left_reward, states + 1: 1}
    rows = [
        (state, action, state + step, 1.0, rewards.get(state + step, 0))
        for state in range(1, states + 1)
        for action, step in enumerate((-1, 1))
    ]
    return _table(rows, states + 2, ["left", "right"], (states + 1) // 2, grid=(1, states + 2))


def gambler(heads: Fraction = 0.4, goal: Annotated[int, Field(ge=2, le=2000)] = 100) -> TransitionTable:
    """Example 4.3."""
    rows = [
        (capital, stake - 1, capital + change, chance, capital + change == goal)
        for capital in range(1, goal)
        for stake in range(1, min(capital, goal - capital) + 1)
        for change, chance in ((stake, heads), (-stake, 1 - heads))
    ]
    return _table(rows, goal + 1, [f"stake {stake}" for stake in range(1, goal // 2 + 1)], None)


def car_rental() -> TransitionTable:
    """Example 4.2, with whole Poisson tails. A row's reward is its expectation given the next state."""
    (first, first_rented), (second, second_rented) = _rental_day(3, 3), _rental_day(4, 2)
    parts = []
    for state, (here, there) in enumerate(np.ndindex(21, 21)):
        for moved in range(-min(there, 5), min(here, 5) + 1):
            one, two = min(here - moved, 20), min(there + moved, 20)
            rewards = 10 * np.add.outer(first_rented[one], second_rented[two]) - 2 * abs(moved)
            chances = np.outer(first[one], second[two]).ravel()
            parts.append(
                np.broadcast_arrays(state, moved + 5, np.arange(441), chances, rewards.ravel(), False)
            )
    return TransitionTable.from_columns(
        [np.concatenate(column) for column in zip(*parts, strict=True)],
        11,
        np.ones(441),
        state_names=[f"{here} and {there}" for here, there in np.ndindex(21, 21)],
        action_names=[str(moved) for moved in range(-5, 6)],
        grid=(21, 21),
    )


def _rental_day(requests: int, returns: int) -> tuple[Array, Array]:
    """For each count of cars in the morning and in the evening: its chance, and the mean rented."""
    asked, back = (
        [exp(-mean) * mean**count / factorial(count) for count in range(45)] for mean in (requests, returns)
    )
    chances, rented = np.zeros((2, 21, 21))
    for cars, wanted, returned in np.ndindex(21, 45, 45):
        out, chance = min(cars, wanted), asked[wanted] * back[returned]
        chances[cars, min(cars - out + returned, 20)] += chance
        rented[cars, min(cars - out + returned, 20)] += chance * out
    return chances, rented / chances


def baird() -> TransitionTable:
    """Section 11.2, with its eight features."""
    rows = [(state, 0, upper, 1 / 6, 0.0) for state in range(7) for upper in range(6)]
    features = np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]])
    return _table(
        rows + [(state, 1, 6, 1.0, 0.0) for state in range(7)],
        7,
        ["dashed", "solid"],
        None,
        features=features,
    )


def random(
    states: Annotated[int, Field(ge=1, le=2**24)] = 100,
    actions: Annotated[int, Field(ge=1, le=1000)] = 4,
    outcomes: Annotated[int, Field(ge=1, le=1000)] = 2,
    seed: Annotated[int, Field(ge=0)] = 0,
) -> TransitionTable:
    """Each action leads to `outcomes` states drawn at random, with rewards from -1 to 1. It never ends."""
    generator, rows = np.random.default_rng(seed), states * actions * outcomes
    if rows > 200_000_000:
        raise ValueError(f"{rows:,} transitions are more than 200 million")
    chances = generator.exponential(size=(states * actions, outcomes))
    chances /= chances.sum(1, keepdims=True)
    return TransitionTable(
        actions=actions,
        offsets=np.arange(0, rows + 1, outcomes),
        next_states=generator.integers(states, size=rows, dtype=np.int32),
        probabilities=chances.ravel(),
        rewards=generator.uniform(-1, 1, rows),
        ends=np.zeros(rows, bool),
        starts=np.full(states, 1 / states),
    )


TASKS: dict[str, Callable[..., TransitionTable]] = {
    f"mdp/{task.__name__.replace('_', '-')}": task
    for task in (gridworld, jump_gridworld, windy_gridworld, random_walk, gambler, car_rental, baird, random)
}
