"""The Python API. It imports torch only once the recipe's keys have been checked."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib import import_module
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rlplug.contracts.runner import Runner
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.checking import blame_key
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.recipe.tables import EvaluationSettings
from rlplug.recipe.validation import (
    RecipeSource,
    adopt_layout,
    check_processes,
    command_settings,
    environment_alone,
    evaluation_env_settings,
    read_draft,
    validate,
)
from rlplug.runs import run_folder
from rlplug.runs.checkpoints import find_checkpoint, read_checkpoint
from rlplug.runs.record import Run, RunRecord
from rlplug.system.console import notice, quiet_libraries
from rlplug.system.errors import UserError
from rlplug.system.launchers import is_first_rank, launched_layout
from rlplug.system.machine import limit_spinning
from rlplug.system.watchdog import Watchdog

if TYPE_CHECKING:
    from rlplug.contracts.agent import Agent
    from rlplug.runs.saved_run import SavedRun
    from rlplug.training.job import Job
    from rlplug.training.playback import Played
    from rlplug.training.score import Score

Folder = str | os.PathLike[str]
Checkpoint = Literal["best", "latest"] | None


class Plan(NamedTuple):
    """What running a recipe would take."""

    recipe: dict[str, dict[str, Any]]
    """Every setting, resolved for this process."""
    processes: int
    """Workers or ranks on this machine."""
    memory: int
    """An estimate, in bytes."""
    metrics: Sequence[str] = ("*",)
    """The columns that metrics.csv may have. A * stands for those that a plugin does not list."""


def read_recipe(
    recipe: RecipeSource, overrides: Mapping[str, Any] | None = None, *, plugins: Iterable[PluginSource] = ()
) -> dict[str, Any]:
    """The tables as they are given, after `extends`. Those of commands are validated, as their settings."""
    draft = read_draft(recipe, overrides, "--set", plugins=plugins)
    return draft.tables | {name: command_settings(draft, name) for name in draft.registry.command_tables()}


def check(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
) -> Plan:
    """Builds the environment and the agent, without training. Bad input raises `UserError`."""
    job = check_draft(read_draft(recipe, overrides, plugins=plugins, env=env))
    resolved = job.setup.recipe
    return Plan(resolved.tables(), resolved.learners_per_node, job.memory, resolved.metric_names())


def check_draft(draft: Draft) -> "Job":
    check_processes(validate(draft), draft)
    with quiet_libraries():
        from rlplug.training.job import prepare

        with closing(prepare(draft)) as job:
            return job


def preload() -> None:
    """Imports all that training needs, so that processes which are forked from this one start at once."""
    limit_spinning()
    with quiet_libraries():
        for module in (
            "rlplug.training.trainer",
            "rlplug.training.resuming",
            "torch._dynamo",
            "torch.utils.tensorboard",
        ):
            import_module(module)


def run(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
    out: Folder | None = None,
    resume: bool = False,
    trust: bool = False,
    seed: int | None = None,
    quiet: bool = False,
) -> Run:
    """Trains an agent, then evaluates it.

    `recipe` is a path, the name of a bundled recipe, or a mapping of tables. `overrides` has dotted keys,
    such as "env.id". `env` is a function or class that makes the environment, in place of an id.
    `plugins` are records, modules with hooks or their files. With `resume`, a run in `out` is continued.
    Bad input raises `UserError`. A signal saves the run, and then raises `Stopped`.
    """
    draft = read_draft(recipe, overrides, plugins=plugins, env=env)
    if seed is not None:
        draft.override("run.seed", seed, "seed")
    return _of_first_rank(run_draft(draft, None if out is None else Path(out), quiet, resume, trust))


def resume(
    run: Folder,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
    trust: bool = False,
    quiet: bool = False,
) -> Run:
    """Continues a stopped run or, given a higher limit, extends a finished one."""
    return _of_first_rank(
        resume_folder(Path(run), read_draft({}, overrides, plugins=plugins, env=env), quiet, trust)
    )


def load(
    run: Folder,
    checkpoint: Checkpoint = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
    trust: bool = False,
    device: str = "cpu",
) -> "Agent":
    """The agent of a run folder: by default the best, or the latest if none has been evaluated yet.

    With `device="auto"` it plays on a GPU if its run had one, and this machine has one too.
    """
    asked = read_draft({}, plugins=plugins, env=env)
    with quiet_libraries():
        return open_run(Path(run), checkpoint, asked, trust, {"overrides": overrides or {}}).make_agent(
            device
        )


def evaluate(
    run: Folder,
    checkpoint: Checkpoint = None,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
    trust: bool = False,
    on_frame: Callable[[Any, float], None] | None = None,
    rule: str | Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Scores a saved agent, and gives what `rlplug eval --json` prints.

    With `on_frame` the episodes come one after another, and it gets each RGB image and the frame rate.
    `rule` is a function from an observation to an action, or its name, which plays on the same seeds.
    """
    asked = read_draft({}, plugins=plugins, env=env)
    changes = {
        "overrides": overrides or {},
        "argument": given({"evaluation.episodes": episodes, "run.seed": seed}),
    }
    with quiet_libraries():
        saved = open_run(Path(run), checkpoint, asked, trust, changes)
        return score_run(saved, on_frame, rule).to_json() | {"steps": saved.steps}


def play(
    run: Folder | None,
    episodes: int,
    *,
    rule: str | Callable[..., Any] | None = None,
    checkpoint: Checkpoint = None,
    seed: int = 0,
    deterministic: bool = True,
    epsilon: float = 0,
    overrides: Mapping[str, Any] | None = None,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
    trust: bool = False,
) -> Iterator["Played"]:
    """Episodes of a run's agent or, with `rule`, of that. Without a run, `overrides` describe `[env]`.

    `epsilon` is the share of steps with a random action.
    """
    with quiet_libraries():
        from rlplug.training.baselines import Rule
        from rlplug.training.playback import Manner, play_episodes

        if run is None:
            draft = read_draft({}, overrides, "--set", plugins=plugins, env=env)
            source, spaces, limits = environment_alone(draft), None, EvaluationSettings()
        else:
            asked = read_draft({}, plugins=plugins, env=env)
            saved = open_run(Path(run), checkpoint, asked, trust, {"--set": overrides or {}})
            recipe, draft, spaces = saved.recipe(), saved.draft, saved.spaces.raw
            if not recipe.has_environment:
                raise UserError(f"{run} has learned from data alone. Name an environment, with --env.")
            source, limits = saved.source(recipe, evaluation_env_settings(recipe, draft)), recipe.evaluation

        def make_agent(spaces: Any) -> "Agent":
            return saved.make_agent("auto") if rule is None else Rule(spaces, rule)

        with blame_key(draft):
            yield from play_episodes(
                source, spaces, make_agent, episodes, Manner(seed, deterministic, epsilon, limits.max_steps)
            )


def adopt(
    recipe: RecipeSource,
    make_state: Callable[["Agent"], dict[str, Any]],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: Folder,
    env: Callable[..., Any] | None = None,
    plugins: Iterable[PluginSource] = (),
) -> Run:
    """Makes a run folder, at step 0, of weights that were learned elsewhere, and evaluates them.

    `make_state` is given the recipe's untrained agent, and returns the state that it should have.
    """
    draft = read_draft(recipe, overrides, "--set", plugins=plugins, env=env)
    run_folder.require_unused(Path(out))
    with ExitStack() as stack:
        runner, watchdog = _start(validate(draft), stack)
        stack.enter_context(quiet_libraries())
        from rlplug.training.job import prepare
        from rlplug.training.trainer import train

        job = stack.enter_context(closing(prepare(draft)))
        assert job.agent is not None
        job = replace(job, adopts=make_state(job.agent))
        return _of_first_rank(train(job, runner, watchdog, Path(out), quiet=True))


def score_run(saved: "SavedRun", on_frame: Callable[[Any, float], None] | None, rule: Any) -> "Score":
    from rlplug.training.evaluation import evaluate_saved

    return evaluate_saved(saved, on_frame, rule)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def open_run(
    folder: Path, checkpoint: str | None, asked: Draft, trust: bool, changes: Mapping[str, Mapping[str, Any]]
) -> "SavedRun":
    """`changes` has the overrides from each origin."""
    find_checkpoint(folder, checkpoint)  # fails before torch is imported
    from rlplug.runs.saved_run import SavedRun

    saved = SavedRun(folder, checkpoint, asked, trust)
    for origin, overrides in changes.items():
        if overrides:
            saved.change(overrides, origin)
    return saved


def run_draft(
    draft: Draft, out: Path | None, quiet: bool, resume: bool = False, trust: bool = False
) -> Run | None:
    """Gives None on every rank but the first."""
    adopt_layout(draft)
    recipe = validate(draft)
    check_processes(recipe, draft)
    if resume and out is None:
        raise UserError("--resume needs --out, to know which run to continue.")
    limit_spinning()
    with ExitStack() as stack:
        has_begun = resume and out is not None and run_folder.has_begun(out)
        if out is not None and not has_begun:
            run_folder.require_unused(out)
        elif out is not None:
            if is_first_rank(recipe.ranks):
                run_folder.lock(out, stack)
            if not run_folder.is_false_start(out):
                return _continue(out, draft, quiet, trust, True, stack)
        runner, watchdog = _start(recipe, stack)
        stack.enter_context(quiet_libraries())
        from rlplug.training.job import prepare

        job = stack.enter_context(closing(prepare(draft)))
        from rlplug.training.trainer import train

        with blame_key(draft):
            return train(job, runner, watchdog, out, quiet, starts_over=has_begun)


def resume_folder(folder: Path, asked: Draft, quiet: bool, trust: bool) -> Run | None:
    run_folder.require_resumable(folder)
    adopt_layout(asked)
    limit_spinning()
    with ExitStack() as stack:
        if is_first_rank(prod(launched_layout().values())):
            run_folder.lock(folder, stack)
        return _continue(folder, asked, quiet, trust, False, stack)


def _continue(
    folder: Path, asked: Draft, quiet: bool, trust: bool, is_whole: bool, stack: ExitStack
) -> Run | None:
    run_folder.require_resumable(folder)
    stack.enter_context(quiet_libraries())
    from rlplug.training.resuming import prepare_resume

    job = stack.enter_context(closing(prepare_resume(folder, asked, trust, is_whole)))
    recipe, record = job.setup.recipe, RunRecord(folder)
    assert job.resumes is not None and job.agent is not None
    if record.has_ended and not job.resumes.is_changed:
        if not quiet and is_first_rank(recipe.ranks):
            end = "finished" if record.summary["status"] == "finished" else "not converged"
            notice(f"{folder} has {end}, after {record.summary['steps']:,} steps. A higher limit extends it.")
        job.agent.load_state_dict(read_checkpoint(find_checkpoint(folder, None))["agent"])
        return Run(folder, job.agent)
    record.metrics  # noqa: B018 - if they cannot be read, it is said before anything has changed
    check_processes(recipe, asked)
    runner, watchdog = _start(recipe, stack)
    from rlplug.training.trainer import train

    with blame_key(asked):
        return train(job, runner, watchdog, folder, quiet)


def _start(recipe: Recipe, stack: ExitStack) -> tuple[Runner, Watchdog]:
    runner = stack.enter_context(closing(recipe.runner.load()(recipe.runner.settings)))
    return runner, stack.enter_context(closing(Watchdog(recipe.run.hang_minutes)))


def _of_first_rank(run: Run | None) -> Run:
    if run is None:  # under torchrun or SLURM every rank runs the script, and what follows needs a run
        raise SystemExit(0)
    return run
