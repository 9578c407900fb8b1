"""Does an algorithm learn known answers, trace faithfully and resume exactly?"""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

from rlplug.contracts.learner import Learner, Team
from rlplug.contracts.settings import OptimizerSettings
from rlplug.gradient.learner import GradientLearner
from rlplug.gradient.recording.function import checking_often
from rlplug.plugins.records import Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.testing.probes import GAMMA, Probes, diagnose
from rlplug.testing.trial import Overrides, Trial, are_equal, checkpoint_of, undisturbed
from rlplug.training.evaluation import Evaluator
from rlplug.training.job import Job, prepare

FIRST_LOOK, MOST_STEPS = 500, 50_000
UPDATES = 12


def check_algorithm(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    """Trains it on tiny tasks, with discrete and with continuous actions where it takes them.

    One whose trial names an environment is trained there instead, and must reach `run.target_return`.
    """
    trial = Trial("algorithm", plugin, overrides, plugins)
    with undisturbed():
        if "env.id" in trial.overrides:
            job = partial(_prepare, trial, None)
            _check_target(trial, job({}))
            return _check_tracing_and_resuming(trial, job)
        kinds = [kind for kind in ("discrete", "continuous") if kind in trial.plugin.actions]
        trial.require(kinds, 'takes no actions that the tiny tasks have. Name an "env.id" in its trial.')
        for kind in kinds:
            job = partial(_prepare, trial, partial(Probes, kind == "continuous"))
            _check_learning(trial, job({}))
            _check_tracing_and_resuming(trial, job)
    return None


def _prepare(trial: Trial, env: Callable[..., Any] | None, changes: dict[str, Any]) -> Job:
    keys = trial.plugin.settings.model_fields
    fixed = {"algorithm.name": trial.plugin.name, "runner": {"name": "sync"}} | changes
    fixed |= {"algorithm.gamma": GAMMA} if env else {}
    fixed = {
        key: value for key, value in fixed.items() if key.removeprefix("algorithm.") in (key, "name", *keys)
    }
    return prepare(trial.draft({"run.steps": MOST_STEPS}, fixed, env))


def _check_target(trial: Trial, job: Job) -> None:
    recipe, steps, mean = job.setup.recipe, 0, -math.inf
    target = recipe.run.target_return
    trial.require(
        target is not None, "names an environment in its trial, which then needs run.target_return."
    )
    assert job.agent is not None and recipe.run.steps is not None and target is not None
    with (
        closing(job.setup.make_learner(Team())) as learner,
        closing(Evaluator(job.setup, job.evaluation_source)) as evaluator,
    ):
        while steps < recipe.run.steps and mean < target:
            steps += learner.advance(steps, max(FIRST_LOOK, steps))
            job.agent.load_state_dict(learner.agent_state())
            mean = evaluator.score(job.agent, 0).mean
    trial.require(
        mean >= target, f"scores {mean:.2f} after {steps:,} steps, short of its target of {target}."
    )


def _check_learning(trial: Trial, job: Job) -> None:
    """Must be right at two looks, the second twice as late: a wrong value may pass through the right one."""
    agent, steps, right_since, fault = job.agent, 0, 0, None
    assert agent is not None and job.setup.recipe.run.steps is not None

    def fresh(method: Any, state: int, **options: Any) -> Any:
        agent.reset()
        return method(state, **options)

    with closing(job.setup.make_learner(Team())) as learner:
        first = deepcopy(_without_statistics(learner.agent_state()))
        while steps < job.setup.recipe.run.steps or right_since:
            steps += learner.advance(steps, max(FIRST_LOOK, int(0.42 * steps)))
            is_finished = learner.report().finished
            agent.load_state_dict(learner.agent_state())
            act = (
                partial(fresh, agent.act, deterministic=True) if trial.plugin.load().improves_policy else None
            )
            fault = diagnose(partial(fresh, agent.value) if agent.has_values else None, act)
            right_since = 0 if fault else right_since or steps
            if is_finished or (right_since and steps >= 2 * right_since):
                break
        unchanged = fault and are_equal(first, _without_statistics(learner.agent_state()))
    trial.require(not unchanged, f"never changes its agent, in {steps:,} steps. Does any gradient reach it?")
    trial.require(not fault, f"{fault} (After {steps:,} steps.)")


def _check_tracing_and_resuming(trial: Trial, prepare_with: Any) -> None:
    def start(horizon: int) -> closing[Learner]:
        changes: dict[str, Any] = {"run.horizon": horizon}
        if issubclass(trial.plugin.settings, OptimizerSettings):
            changes["algorithm.lr_schedule"] = "linear"
        return closing(prepare_with(changes).setup.make_learner(Team()))

    def go_on(learner: Learner, now: int, until: int) -> tuple[int, dict[str, Any]]:
        while now < until and not learner.report().finished:
            now += learner.advance(now, until - now)
        learner.report()
        return now, deepcopy(learner.agent_state())

    # Far enough for several updates and, if there is a target network, for a copy to it.
    with start(MOST_STEPS) as learner:
        job, half, updates = prepare_with({}), 0, 0
        while updates < UPDATES or half < getattr(job.setup.settings, "target_period", 0):
            half += learner.advance(half, 1)
            report = learner.report()
            is_done = report.finished or half > (job.setup.recipe.run.steps or 0)
            updates += UPDATES if is_done else report.updates
    with start(3 * half) as learner:
        middle, _ = go_on(learner, 0, half)
        with checkpoint_of(trial, learner) as load:
            _, unbroken = go_on(learner, middle, 2 * half)
            with start(3 * half) as restored:
                load(restored)
                _, resumed = go_on(restored, middle, 2 * half)
    with start(3 * half) as learner, checking_often():
        now = 0
        while isinstance(learner, GradientLearner) and now < 2 * half:
            now += learner.advance(now, 1)
        for part in learner.parts if isinstance(learner, GradientLearner) else ():
            trial.require(
                not part.has_drifted,
                f"has a {part.name} whose recorded form would go on with stale results for a while: "
                f"{part.obstacle}. Keep what changes in a tensor, or remove `traceable = True` there.",
            )
    trial.require(
        are_equal(resumed, unbroken),
        "goes on differently after a resume, so it has state that it does not save. Keep that in "
        "buffers or in `get_extra_state`, and draw random numbers from the global generators.",
    )


def _without_statistics(state: dict[str, Any]) -> dict[str, Any]:
    """A normaliser's change whether or not anything is learned."""
    owners = tuple(key.removesuffix("count") for key in state if str(key).endswith(".count"))
    return {key: it for key, it in state.items() if not str(key).startswith(owners)}
