"""Groups runs by the settings that differ, and scores the groups."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.resources import files
from statistics import fmean, median
from typing import Any, TypeVar

from rlplug import printable, shareable
from rlplug_report.runs import Run
from rlplug_report.statistics import Estimate, estimate

Key = TypeVar("Key", bound=Hashable)

# These change where a run is, how long it is or how it is watched, and not what it learns.
# `run.horizon` is among them because it follows `run.steps`.
PASSED_OVER = re.compile(
    r"env\.(id|name|groups|subprocess|log_info)|evaluation\..*|buffer\.(storage|folder|saved)"
    r"|trainer\.(accelerator|strategy|callbacks|logger).*"
    r"|run\.(seed|steps|minutes|target_return|horizon|compile|threads|log_period|checkpoint_minutes|hang_minutes)"
)
# Scores are comparable only where these are equal.
PROTOCOL = re.compile(
    r"evaluation\.(?!period|episodes|env\.num_envs).*|env\.(?!id|name|groups|subprocess|log_info|num_envs"
    r"|clip_rewards|terminal_on_life_loss|screen_size|frame_stack|single_instance).*"
)


def show(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return "unset" if value is None else printable(text)


def hide_secrets(runs: list[Run], varied: Collection[str]) -> None:
    """A report is made to be sent on. Hidden values are numbered where they differ, so that groups remain."""
    for key in {key for run in runs for key in run.settings}:
        own = [run for run in runs if key in run.settings]
        numbers = {text: number for number, text in enumerate(split(own, partial(_shown, key)), 1)}
        for run in own:
            value = run.settings[key]
            if (shown := shareable(key, value, shows_text=key in varied)) != value:
                run.settings[key] = show(shown) + f" #{numbers[show(value)]}" * (len(numbers) > 1)


def split(runs: Iterable[Run], by: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    parts: dict[Key, list[Run]] = {}
    for run in runs:
        parts.setdefault(by(run), []).append(run)
    return parts


def _shown(key: str, run: Run) -> str:
    return show(run.settings.get(key))


def differing(runs: list[Run], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({_shown(key, run) for run in runs}) > 1]


@dataclass
class Cell:
    """The runs of one group on one task."""

    task: str
    group: str
    runs: list[Run]
    flags: list[str]

    @cached_property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs if run.score is not None]

    @cached_property
    def estimate(self) -> Estimate | None:
        return estimate([self.scores]) if self.scores else None


class Comparison:
    def __init__(self, runs: list[Run], metric: str | None, varied: Collection[str] = ()) -> None:
        hide_secrets(runs, varied)
        self.runs, self.metric, self.tasks = runs, metric, split(runs, lambda run: run.task)
        keys = list(dict.fromkeys(["algorithm.name", *(key for run in runs for key in run.settings)]))
        self.differences = [
            key
            for key in differing(runs, keys)
            if (key in varied and key != "env.id") or not PASSED_OVER.fullmatch(key)
        ]
        # A key makes groups only if it parts runs that are otherwise alike. One that is tuned for each
        # task, or that comes with another algorithm, does not.
        self.keys, alike = list[str](), list(self.tasks.values())
        for key in self.differences:
            parts = [part for own in alike for part in split(own, partial(_shown, key)).values()]
            self.keys += [key] * (len(parts) > len(alike) or key == "algorithm.name")
            alike = parts
        groups = split(runs, lambda run: tuple(show(run.settings.get(key)) for key in self.keys))
        members = sorted(
            groups.values(), key=lambda own: [_rank(own[0].settings.get(key)) for key in self.keys]
        )
        self.groups = dict(zip(self._labels([own[0] for own in members]), members, strict=True))
        self.cells = []
        for task, all_runs in self.tasks.items():
            mixed = differing(all_runs, filter(PROTOCOL.fullmatch, keys))
            longest = max(run.steps for run in all_runs)
            for label, group in self.groups.items():
                if own := [run for run in group if run.task == task]:
                    self.cells.append(Cell(task, label, own, _flags(own, mixed, longest)))

    def _labels(self, examples: list[Run]) -> list[str]:
        """Each names the keys, in order, that tell its group from those which are still like it."""
        ends = Counter(key.rpartition(".")[2] for key in self.keys)
        labels = []
        for run in examples:
            alike, parts = (
                examples,
                [show(run.settings["algorithm.name"])] * ("algorithm.name" in self.keys or not self.keys),
            )
            for key in self.keys:
                value, end = show(run.settings.get(key)), key.rpartition(".")[2]
                same = [other for other in alike if show(other.settings.get(key)) == value]
                if len(same) < len(alike) and key != "algorithm.name":
                    parts.append(f"{end if ends[end] == 1 and end != 'name' else key} = {value}")
                alike = same
            labels.append(", ".join(parts))
        return labels

    @cached_property
    def is_atari(self) -> bool:
        scored = [run for run in self.runs if run.score is not None]
        return bool(scored) and not self.metric and all(run.human_percent is not None for run in scored)

    @cached_property
    def overall(self) -> dict[str, Estimate]:
        """Across tasks, for the groups that have a score on each.

        Atari's scale is from random to human. Another task's is from the lowest score or first return that
        any run had on it to the highest.
        """
        scaled: dict[str, list[list[float]]] = {label: [] for label in self.groups}
        for cell in [cell for cell in self.cells if cell.scores]:
            if self.is_atari:
                scaled[cell.group].append([run.human_percent for run in cell.runs if run.score is not None])  # type: ignore[misc]
                continue
            runs = self.tasks[cell.task]
            seen = [run.score for run in runs if run.score is not None]
            seen += [run.values[0] for run in runs if len(run.values)]
            low, high = min(seen), max(seen)
            scaled[cell.group].append([100 * (score - low) / (high - low or 1) for score in cell.scores])
        return {label: estimate(own) for label, own in scaled.items() if len(own) == len(self.tasks) > 1}

    @cached_property
    def human_normalised(self) -> list[tuple[str, int, float, float]]:
        """On the games that all groups have: each group's and each paper's games, mean and median."""
        percents: dict[str, list[float]] = {}
        games = set()
        cells = [
            it
            for it in self.cells
            if not self.metric and any(run.human_percent is not None for run in it.runs)
        ]
        counts, groups = Counter(cell.task for cell in cells), {cell.group for cell in cells}
        for cell in [cell for cell in cells if counts[cell.task] == len(groups)]:
            if own := [run.human_percent for run in cell.runs if run.human_percent is not None]:
                percents.setdefault(cell.group, []).append(fmean(own))
                games.add(re.sub(r"^ale/|(noframeskip)?-v\d$|_", "", cell.task.lower()))
        # Percentages from the papers' own scores, under each paper's protocol, as tabulated by rldb.
        for row in csv.DictReader((files("rlplug_report") / "papers.csv").read_text("utf-8").splitlines()):
            if row.pop("game") in games:
                for paper in filter(row.get, row):
                    percents.setdefault(paper, []).append(float(row[paper]))
        return [(name, len(own), fmean(own), median(own)) for name, own in percents.items()]

    @cached_property
    def findings(self) -> list[tuple[Cell, int, str]]:
        """Each kind once for a cell, with how many of its runs have it."""
        found = []
        for cell in self.cells:
            texts = [text for run in cell.runs for text in run.findings]
            for kind, count in Counter(text.partition(":")[0] for text in texts).items():
                found.append((cell, count, next(text for text in texts if text.startswith(kind))))
        return found


def _rank(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, show(value))


def _flags(runs: list[Run], mixed: list[str], longest: float) -> list[str]:
    counts = Counter(run.status for run in runs if run.status != "finished")
    short = [run for run in runs if run.status == "finished" and not run.has_ended_well]
    counts["short"] = sum(run.steps < 0.9 * longest for run in short)
    counts["with cut episodes"] = sum(run.has_cut_episodes for run in runs)
    counts["with a repeated seed"] = len(runs) - len({show(run.settings.get("run.seed")) for run in runs})
    flags = [f"{count} {what}" for what, count in counts.items() if count]
    return flags + [f"mixed protocol ({', '.join(mixed)})"] * bool(mixed)
