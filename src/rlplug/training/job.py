"""Resolves a recipe against its environment and this machine. Every mistake is found here or before."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from rlplug.contracts.agent import Agent
from rlplug.contracts.environment import EnvironmentSource, SoleInstance, require_fit
from rlplug.contracts.spaces import Spaces
from rlplug.contracts.tensor_env import TensorEnv
from rlplug.plugins.registry import Registry
from rlplug.recipe.checking import blame
from rlplug.recipe.devices import choose_accelerator
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Choice, Recipe
from rlplug.recipe.setup import Setup
from rlplug.recipe.sizes import WeightBudget, require_room_for_update
from rlplug.recipe.validation import evaluation_env_settings, least_memory, make_source, validate
from rlplug.runs.warm_start import fitted, inherit_settings, read_start
from rlplug.system.console import notice
from rlplug.system.errors import UserError
from rlplug.training.named_callbacks import find_extras
from rlplug.training.trying_out import find_spaces, try_out

# Below this many weights, overhead outweighs arithmetic, and neither threads nor a GPU gain anything.
SMALL_NETWORK = 200_000
SMALL_UPDATE = 15_000_000  # the same for weights times batch size
# Compiling takes up to a minute. It saves about 0.3 ms on each update, or 2 ms with images.
UPDATES_THAT_REPAY_COMPILING = 200_000
IMAGE_UPDATES_THAT_REPAY_COMPILING = 30_000


@dataclass(frozen=True)
class Job:
    class Past(NamedTuple):
        folder: Path
        is_trusted: bool
        """By the user's word. A signature on the recipe says nothing of the pickles, which have their own."""
        is_changed: bool

    setup: Setup
    agent: Agent | None
    """Untrained. Evaluation loads the learner's weights into it. Ranks that Lightning starts have none."""
    evaluation_source: EnvironmentSource
    history: dict[str, Any]
    """For checkpoints: the "plugin_files", the keys that were "given", the "changes" at each resume,
    and the "users_files" that the folder had before the run."""
    memory: int
    """About how many bytes it needs on this machine."""
    registry: Registry | None = None
    """The first rank's."""
    resumes: Past | None = None
    adopts: dict[str, Any] | None = None
    """An agent's state. The run then only saves and evaluates it."""

    def close(self) -> None:
        assert self.setup.environment is not None
        self.setup.environment.close()


def prepare(draft: Draft, resumed_spaces: Spaces | None = None) -> Job:
    recipe = validate(draft)
    if (script := sys.modules["__main__"]).__name__ == "__mp_main__":
        # In a child of `multiprocessing` the script has this name, which our own children cannot import.
        cloudpickle.register_pickle_by_value(script)
    with ExitStack() as on_failure:
        with blame(draft, "env.id"):
            source = make_source(draft, recipe, recipe.env.settings)
            source = SoleInstance(source) if recipe.env.settings.single_instance else source
            on_failure.callback(source.close)
        job = _resolve(draft, recipe, source, resumed_spaces)
        on_failure.pop_all()
    return job


def _resolve(draft: Draft, recipe: Recipe, source: EnvironmentSource, past: Spaces | None) -> Job:
    given = draft.dotted_keys
    is_resumed, start = past is not None, None
    with blame(draft):
        if recipe.run.init_from is not None and not is_resumed:
            start = read_start(recipe.run.init_from)
            past = Spaces.from_data(start["spaces"])
            inherit_settings(draft, recipe, start)
        if not is_resumed and draft.origin("run.steps") != draft.origin("run.horizon") == draft.source:
            require_learning_to_the_end(recipe)
    sample, spaces = find_spaces(draft, source, past)
    recipe = validate(draft)
    if spaces.groups:  # it has to know the groups that have now been settled
        source = make_source(draft, recipe, recipe.env.settings)
    source.follow_spaces(spaces.raw)
    evaluation_source = source
    if not recipe.env.settings.single_instance:
        with blame(draft, "evaluation.env"):
            evaluation_source = make_source(draft, recipe, evaluation_env_settings(recipe, draft))
            if recipe.evaluation.env and spaces.groups:
                evaluation_source.follow_spaces(spaces)
            if recipe.evaluation.env:
                require_fit(
                    try_out(evaluation_source)[0].spaces, Setup(validate(draft, spaces), spaces).acting_spaces
                )
            evaluation_source.follow_spaces(spaces.raw)
    for key in ("callbacks", "logger"):
        with blame(draft, f"trainer.{key}"):
            find_extras(recipe.trainer, key)
    if recipe.curriculum and recipe.collector is None:
        with blame(draft, "curriculum.stages"):
            raise UserError(f"are for gradient algorithms, which {recipe.algorithm.name} is not")
    resolved = validate(draft, spaces)
    with blame(draft, "algorithm.name"):
        for name, own in (resolved.groups or {"": resolved}).items():
            _require_action_kind(draft, own, spaces.groups.get(name, spaces))
    setup = Setup(_with_periods(resolved, is_resumed), spaces, source)
    # Some simulators come only in batches of their own.
    batches = (
        1 if recipe.env.settings.single_instance else ceil(recipe.env.settings.num_envs / sample.num_envs)
    )
    setup = _with(setup, "env", num_envs=batches * sample.num_envs)
    if spaces.sets:
        setup = _with(setup, "env", largest_set=spaces.largest_set)
    with blame(draft):
        algorithm = setup.recipe.implementation()
        setup = _with(setup, "run", compile=_compile_mode(setup, algorithm.planned_updates(setup)))
        with WeightBudget(setup.recipe):
            agent = algorithm.make_agent(setup)
        require_room_for_update(setup, algorithm.weight_uses(setup), agent.state_dict())
        agent.preprocessing = recipe.env.settings.preprocessing()
        weights = sum(value.numel() for value in agent.state_dict().values() if torch.is_tensor(value))
        why_large = _why_large(spaces, weights, algorithm.weight_uses(setup))
        setup = _with(setup, "run", threads=recipe.run.threads or (setup.cores if why_large else 1))
        is_on_gpu = isinstance(sample, TensorEnv) and sample.tensor_device.type != "cpu"
        why_gpu = "the simulator runs on one" if is_on_gpu else why_large
        setup = _with(setup, "trainer", accelerator=choose_accelerator(recipe, spaces, why_gpu))
        if recipe.run.compile == "auto" and not why_large and setup.recipe.trainer.accelerator == "cpu":
            setup = _with(setup, "run", compile="trace")  # whose tape is faster than compiled code here
        setup = _with(setup, "env", groups=_groups(setup, batches, sample.steps_in_background))
        if setup.recipe.data and setup.recipe.buffer and not is_resumed:
            setup = _with_room_for_data(setup, "buffer.capacity" in given)
        memory = (algorithm.check_resources(setup) or 0) + least_memory(setup.recipe)
        if start is not None:
            _require_fit(setup, agent, start)
    history = {
        "plugin_files": [str(source) for source in draft.registry.given if isinstance(source, Path)],
        "given": given,
        "changes": [],
        "users_files": [],
    }
    return Job(setup, agent, evaluation_source, history, memory, draft.registry)


def _with_room_for_data(setup: Setup, is_given: bool) -> Setup:
    experience, capacity = setup.experience(), dict(setup.recipe.buffer.settings).get("capacity")  # type: ignore[union-attr]
    if not experience.has_rewards:
        raise UserError("has no rewards, which a buffer needs", "data.path")
    if is_given and (capacity or 0) < len(experience):
        raise UserError(f"should hold the data's {len(experience):,} steps", "buffer.capacity")
    return (
        setup if is_given or capacity is None else _with(setup, "buffer", capacity=capacity + len(experience))
    )


def _require_fit(setup: Setup, agent: Agent, start: dict[str, Any]) -> None:
    try:
        agent.load_state_dict(fitted(setup, start["agent"], agent.state_dict()))
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(f"its agent has another network: {error}", "run.init_from") from error


def require_learning_to_the_end(recipe: Recipe, steps: int = 0) -> None:
    """For a limit that was raised after `run.horizon` had been fixed. `steps` have been taken."""
    run, settings = recipe.run, recipe.algorithm.settings
    falling = [key for key, value in settings if key.endswith("_schedule") and value == "linear"]
    if falling and run.horizon and max(run.steps or 0, steps + 1) > run.horizon:
        raise UserError(
            f"takes {falling[0].removesuffix('_schedule')} to 0 at step {run.horizon:,}, and nothing "
            'would be learned after that. Set it to "constant", with a small algorithm.lr.',
            f"algorithm.{falling[0]}",
        )


def _groups(setup: Setup, batches: int, steps_in_background: bool) -> int:
    env, is_on_gpu = setup.recipe.env.settings, setup.recipe.trainer.accelerator != "cpu"
    if env.transforms:  # each group would learn statistics of its own
        if (env.groups or 1) > 1:
            raise UserError("should be 1 under env.transforms", "env.groups")
        return 1
    if env.groups is None:
        return 2 if is_on_gpu and steps_in_background and batches >= 16 and batches % 2 == 0 else 1
    if batches % env.groups:
        raise UserError(f"should divide the {batches} copies of the environment", "env.groups")
    return int(env.groups)


def _with(setup: Setup, table: str, **changes: Any) -> Setup:
    old = getattr(setup.recipe, table)
    if isinstance(old, Choice):
        new = replace(old, settings=old.settings.model_copy(update=changes))
    else:
        new = old.model_copy(update=changes)
    return replace(setup, recipe=replace(setup.recipe, **{table: new}))  # type: ignore[arg-type]


def _with_periods(recipe: Recipe, is_resumed: bool) -> Recipe:
    run, evaluation = recipe.run, recipe.evaluation
    log_period = run.log_period or min(
        max((run.steps or 200_000) // 200, 100), recipe.algorithm.load().longest_log_period
    )
    horizon = run.horizon if is_resumed else run.horizon or run.steps
    run = run.model_copy(update={"horizon": horizon, "log_period": log_period})
    if not recipe.has_environment:
        evaluation = evaluation.model_copy(update={"period": 0})
    if evaluation.period is None:
        tenth = (run.steps or 0) // 10 if recipe.target is None else 0
        least = 1000 if recipe.algorithm.settings.uses_data == "only" else 10_000  # a step is then an update
        evaluation = evaluation.model_copy(
            update={"period": max(tenth, least, log_period if not run.log_period else 0)}
        )
    return replace(recipe, run=run, evaluation=evaluation)


def _require_action_kind(draft: Draft, recipe: Recipe, spaces: Spaces) -> None:
    algorithms: list[Any] = [entry.plugin for entry in draft.registry.of_kind("algorithm")]
    able = sorted(plugin.name for plugin in algorithms if spaces.action_kind in plugin.actions)
    if recipe.algorithm.name not in able:
        raise UserError(
            f"{recipe.algorithm.name} cannot take the {spaces.action_kind} actions of "
            f"{recipe.env.settings.id}, {spaces.action_space}. These can: {', '.join(able) or 'none'}."
        )


def _compile_mode(setup: Setup, planned_updates: int) -> str:
    """Decided from the recipe and never from the clock or the cache, so that runs repeat."""
    run = setup.recipe.run
    mode = run.compile
    can_build = any("trace" not in it.modes for it in setup.recipe.compilers("native") or ())
    if mode == "auto":
        may_end_early = setup.recipe.target is not None or (run.minutes is not None and run.minutes < 10)
        enough = (
            IMAGE_UPDATES_THAT_REPAY_COMPILING if setup.spaces.has_images else UPDATES_THAT_REPAY_COMPILING
        )
        is_long = planned_updates >= enough and not may_end_early
        return "native" if is_long and can_build else "trace"
    if mode == "native" and not can_build:
        notice('No C++ compiler was found, so run.compile is "trace".')
        return "trace"
    return mode


def _why_large(spaces: Spaces, weights: int, uses: int) -> str | None:
    if spaces.has_images:
        return "the network reads images"
    if weights > SMALL_NETWORK or weights * uses > SMALL_UPDATE:
        return f"each update applies {weights:,} weights {uses:,} times"
    return None
