"""`rlplug.run` and `rlplug.load`. They import torch only once the recipe's keys have been checked."""

import csv
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlplug.console import quiet_libraries
from rlplug.machine import limit_spinning
from rlplug.recipe.files import Draft
from rlplug.recipe.validation import RecipeSource, blame_key, check_processes, read_draft, validate
from rlplug.run_folder import require_unused

if TYPE_CHECKING:
    from rlplug.agent import Agent


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    summary: dict[str, Any]
    """What summary.json holds."""
    agent: "Agent"
    """The agent that `load(path)` gives."""

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.csv, without their empty cells."""
        with (self.path / "metrics.csv").open(encoding="utf-8", newline="") as file:
            return [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def run(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Callable[..., Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    quiet: bool = False,
) -> Run:
    """Trains an agent, then evaluates it.

    `recipe` is a path, the name of a bundled recipe, or a mapping of tables. `overrides` has dotted keys,
    such as "env.id". `env` is a function or class that makes the environment, in place of an id.
    Bad input raises `UserError`. A signal saves the run, and then raises `Stopped`.
    """
    draft = read_draft(recipe, overrides)
    if env is not None:
        draft.use_env(env)
    if seed is not None:
        draft.override("run.seed", seed, "seed")
    finished = run_draft(draft, None if out is None else Path(out), quiet)
    assert finished is not None, "only rank 0 has the run's folder"
    return finished


def run_draft(draft: Draft, out: Path | None, quiet: bool) -> Run | None:
    """Gives None on every rank but the first."""
    recipe = validate(draft)
    check_processes(recipe, draft)
    if out is not None:
        require_unused(out)
    limit_spinning()
    with closing(recipe.runner.load()(recipe.runner.settings)) as runner, quiet_libraries():
        from rlplug.job import prepare

        with closing(prepare(draft)) as job, blame_key(draft):
            from rlplug.training.trainer import train

            return train(job, runner, out, quiet)


def load(run: str | os.PathLike[str], checkpoint: Literal["best", "latest"] | None = None) -> "Agent":
    """The agent of a run folder: by default the best, or the latest if none has been evaluated yet."""
    with quiet_libraries():
        from rlplug.saved import SavedAgent

        return SavedAgent(Path(run), checkpoint).agent


def evaluate(
    run: str | os.PathLike[str],
    *,
    env: Callable[..., Any] | None = None,
    episodes: int | None = None,
    checkpoint: Literal["best", "latest"] | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Scores a saved agent, and gives what `rlplug eval --json` prints. `env` is as in `run`."""
    with quiet_libraries():
        from rlplug.saved import SavedAgent

        saved = SavedAgent(Path(run), checkpoint)
        return saved.evaluate(env, episodes, seed).to_json() | {"steps": saved.steps}
