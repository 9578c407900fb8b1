"""What a run shows: a live bar on a terminal, plain lines elsewhere, and a learning curve at the end."""

import math
from collections import deque
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlplug.system.console import say
from rlplug.system.output import printable
from rlplug.training.module import Training

LINE_SECONDS = 5
RECENT_EPISODES = 20
LEAST_SECONDS_FOR_A_RATE = 1


class ProgressDisplay:
    def __init__(self) -> None:
        console = Console()
        self._is_live = console.is_terminal and not console.is_dumb_terminal
        columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, expand=True, auto_refresh=False)
        self._task = self._bar.add_task("starting", total=1)
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._marks: deque[tuple[float, int]] = deque(maxlen=20)
        self._eval_return: float | None = None
        self._headline = ""
        self._printed_at = self._looked_at = 0.0
        self._has_updated = False

    def start(self, training: Training) -> None:
        self._printed_at = self._looked_at = training.seconds
        if training.trainer.is_global_zero:
            where = f", from step {training.steps:,}" if training.is_resuming else ""
            say(f"Training {training.recipe.describe()}{where}")
            if self._is_live:
                self._bar.start()

    def show(self, training: Training, eval_return: float | None) -> None:
        self._returns.extend(episode.score for episode in training.report.episodes)
        # A learner may give a mean in place of each episode, or have another headline.
        for name in ("episode_return", training.recipe.algorithm.load().headline):
            if name in training.report.metrics:
                total, count = training.report.metrics[name]
                self._headline = f"{name.removeprefix('episode_').replace('_', ' ')} {_short(total / count)}"
        if eval_return is not None:
            self._eval_return = eval_return
        is_last = training.trainer.should_stop
        # The first chunk, and the first with an update, spend their time on building graphs.
        if not self._marks or (training.report.updates and not self._has_updated):
            self._marks.clear()
            self._marks.append((training.seconds, training.steps))
            self._has_updated = bool(training.report.updates)
        if not training.trainer.is_global_zero or (training.seconds - self._looked_at < 0.25 and not is_last):
            return
        self._looked_at = training.seconds
        self._marks.append((training.seconds, training.steps))
        done, line = self._status(training)
        if self._is_live:
            self._bar.update(
                self._task,
                completed=1 if is_last and not training.signal else done,
                description=printable(line),
                refresh=True,
            )
        # Lines thin out as the run goes on, so that a log of days stays short.
        elif is_last or training.seconds - self._printed_at >= max(LINE_SECONDS, training.seconds / 50):
            self._printed_at = training.seconds
            say(line)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _status(self, training: Training) -> tuple[float, str]:
        run, (then, steps_then) = training.recipe.run, self._marks[0]
        parts = [f"{training.steps:,} steps"]
        if training.seconds - then >= LEAST_SECONDS_FOR_A_RATE and training.steps > steps_then:
            speed = (training.steps - steps_then) / (training.seconds - then)
            left = min(
                ((run.steps or math.inf) - training.steps) / speed,
                60 * (run.minutes or math.inf) - training.seconds,
            )
            parts.append(f"{speed:,.0f}/s")
            if left < 1e9 and not training.trainer.should_stop:
                may_end_early = (
                    training.recipe.target is not None or training.recipe.algorithm.load().converges
                )
                parts.append(f"{'at most ' * may_end_early}{timedelta(seconds=round(max(left, 0)))} left")
        parts += [
            self._headline
            or (f"return {_short(fmean(self._returns))}" if self._returns else "no episode yet")
        ]
        parts += [f"eval {_short(self._eval_return)}"] if self._eval_return is not None else []
        done = max(
            training.steps / (run.steps or math.inf), training.seconds / (60 * (run.minutes or math.inf))
        )
        return done, " | ".join(parts)


def _short(value: float) -> str:
    return f"{value:.3g}" if 0 < abs(value) < 1 else f"{value:,.1f}"


def learning_curve(
    rows: list[dict[str, float]], name: str = "episode_return", width: int = 60, height: int = 8
) -> str:
    """A metric against steps, in plain characters. Without that metric, the training return."""
    name = name if any(name in row for row in rows) else "episode_return"
    points = [(row["steps"], row[name]) for row in rows if name in row]
    if not points:
        return "No training episode finished."
    last = rows[-1]["steps"]
    bins: dict[int, list[float]] = {}
    for steps, score in points:
        bins.setdefault(math.ceil(steps / last * width) - 1, []).append(score)
    means = {column: fmean(scores) for column, scores in bins.items()}
    low, high = min(means.values()), max(means.values())
    height = height if high > low else 1
    grid = [[" "] * width for _ in range(height)]
    for column, mean in means.items():
        grid[round((high - mean) / (high - low or 1) * (height - 1))][column] = "*"
    labels = {height - 1: _short(low), 0: _short(high)}
    margin = max(map(len, labels.values()))
    lines = [
        f"{labels.get(index, ''):>{margin}} |{''.join(cells).rstrip()}" for index, cells in enumerate(grid)
    ]
    axis = [f"{'':{margin}} +{'-' * width}", f"{'':{margin}}  0{f'{last:,.0f} steps':>{width - 1}}"]
    title = "Training return" if name == "episode_return" else name.replace("_", " ").capitalize()
    return "\n".join([title, *lines, *axis])
