"""The values and the policy, as files for the run folder."""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import product
from typing import Any

import numpy as np

from rlplug import Array, TransitionTable, as_text, printable
from rlplug_classical.agent import LinearAgent
from rlplug_classical.bellman import reachable
from rlplug_classical.drawing import Model
from rlplug_classical.policies import action_names
from rlplug_classical.spreadsheets import to_csv

LATTICE_POINTS = 625
MOST_CELLS = 2500
ROWS_AT_ONCE = 2000
CELL = 52
ARROWS = {"up": "↑", "right": "→", "down": "↓", "left": "←"}
LOW, HIGH = np.array([255, 247, 220]), np.array([80, 170, 215])


def describe(agent: LinearAgent, table: TransitionTable | None) -> dict[str, Iterable[bytes]]:
    """For every state or, where observations are continuous, on a lattice over their bounds."""
    grid, actions = table and table.grid, action_names(table, agent.actions)
    inputs: Any = []
    if agent.features.of_states:
        assert agent.states is not None
        inputs, ranges = np.arange(agent.states.count), agent.states.ranges
        # A million names as text would take more memory than their values.
        is_numbered = len(ranges) == 1 and not (table and table.state_names)
        names: Any = ranges[0] if is_numbered else agent.states.names(table)
    elif (bounds := getattr(agent.features, "bounds", None)) is not None and 2 ** len(
        bounds
    ) <= LATTICE_POINTS:
        side = int(LATTICE_POINTS ** (1 / len(bounds)) + 1e-9)
        inputs = np.array(list(product(*(np.linspace(low, high, side) for low, high in bounds))))
        names = [f"({' '.join(f'{it:.4g}' for it in point)})" for point in inputs]
        grid = (side, side) if len(bounds) == 2 else None
    if not len(inputs) or (agent.states and not agent.features.of_states):
        weights = agent.arrays["values"]
        return {
            "weights.csv": to_csv(
                list(map(as_text, actions)) if weights.shape[1] > 1 else ["value"], weights.tolist()
            )
        }
    has_q = agent.arrays["values"].shape[1] > 1

    def states() -> Iterator[tuple[str, float, list[float], list[Any]]]:
        for first in range(0, len(inputs), ROWS_AT_ONCE):
            part = inputs[first : first + ROWS_AT_ONCE]
            values, chances, q = agent.consider(part, part if agent.states else None)
            shown = np.where(agent.arrays["allowed"][part], q, None) if "allowed" in agent.arrays else q  # type: ignore[call-overload]
            columns = (
                map(as_text, map(str, names[first : first + ROWS_AT_ONCE])),
                values.tolist(),
                chances.tolist(),
                shown.tolist(),
            )
            yield from zip(*columns, strict=True)

    def best(chances: list[float]) -> str:
        return as_text(actions[chances.index(max(chances))]) if any(chances) else ""

    files: dict[str, Iterable[bytes]] = {
        "values.csv": to_csv(
            ["state", "value", *(f"q({name})" for name in actions if has_q)],
            ([name, value, *q * has_q] for name, value, _, q in states()),
        ),
        "policy.csv": to_csv(
            ["state", "action", *(f"p({name})" for name in actions)],
            ([name, best(chances), *chances] for name, _, chances, _ in states()),
        ),
    }
    if grid and len(inputs) <= MOST_CELLS:
        values, chances, _ = agent.consider(inputs, inputs if agent.states else None)
        if table is not None and agent.states:
            chances[~reachable(Model.of(table))] = 0
        files["values.svg"] = [_picture(grid, list(map(str, names)), values, chances, actions).encode()]
    return files


def _picture(
    grid: tuple[int, int], names: list[str], values: Array, chances: Array, actions: list[str]
) -> str:
    """Each cell has its value and its likeliest actions. Where no episode acts, it is grey."""
    goes_on: Any = chances.any(1)
    low, high = values[goes_on].min(), values[goes_on].max()
    height, width = CELL * grid[0], CELL * grid[1]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="DejaVu Sans, sans-serif" font-size="12" text-anchor="middle">'
    ]
    for state, (row, column) in enumerate(np.ndindex(grid)):
        colour = (
            LOW + (HIGH - LOW) * (values[state] - low) / (high - low or 1) if goes_on[state] else [205] * 3
        )
        likeliest = (chances[state] == chances[state].max()).nonzero()[0] if goes_on[state] else []
        marks = "".join(ARROWS.get(actions[it], f" {actions[it]}") for it in likeliest)
        value = round(values[state], 3) + 0.0
        label = "" if not goes_on[state] else f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
        parts.append(
            f'<g transform="translate({CELL * column} {CELL * row})">'
            f"<title>{escape(printable(names[state]))}</title>"
            f'<rect width="{CELL}" height="{CELL}" stroke="white" fill="#{bytes(map(int, colour)).hex()}"/>'
            f'<text x="{CELL // 2}" y="22">{label}</text>'
            f'<text x="{CELL // 2}" y="40">{escape(printable(marks.strip()[:7]))}</text></g>'
        )
    return "\n".join([*parts, "</svg>\n"])
