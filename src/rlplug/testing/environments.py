"""Does an environment keep to its spaces, follow its seed and end its episodes properly?"""

from collections.abc import Callable, Iterable
from contextlib import closing
from copy import deepcopy
from typing import Any

import cloudpickle
import numpy as np

from rlplug.contracts.environment import VectorEnv
from rlplug.contracts.spaces import Arrays
from rlplug.contracts.step import Step
from rlplug.plugins.records import Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.checking import blame
from rlplug.recipe.validation import make_source, validate
from rlplug.system.randomness import seed_globally
from rlplug.testing.trial import Overrides, Trial, undisturbed

STEPS = 250


def check_environment(
    plugin: str | Plugin,
    overrides: Overrides = None,
    plugins: Iterable[PluginSource] = (),
    env: Callable[..., Any] | None = None,
) -> None:
    """Plays it at random. The plugin's `trial` or `overrides` gives "env.id", unless `env` makes it."""
    trial = Trial("environment", plugin, overrides, plugins)
    draft = trial.draft({}, trial.harness() | {"env.name": trial.plugin.name}, env)
    recipe = validate(draft)
    trial.subject = recipe.env.settings.id
    with undisturbed(), blame(draft, "env.id"):
        source, plays = make_source(draft, recipe, recipe.env.settings), []
        for fault in source.faults():
            trial.require(False, fault)
        count = 1 if recipe.env.settings.single_instance else 2
        for own in (source, cloudpickle.loads(cloudpickle.dumps(source))):  # as a worker gets it
            with closing(own.make(count, cores=1, training=False)) as batch:
                plays.append(_play(trial, batch))
    first, second = ([{key: array.tobytes() for key, array in it.items()} for it in play] for play in plays)
    trial.require(
        first == second,
        "does not follow its seed: the same seed and actions gave two different runs. Draw from "
        "`self.np_random`, after `super().reset(seed=seed)`, or from a generator made with that seed.",
    )


def _play(trial: Trial, env: VectorEnv) -> list[Arrays]:
    seed_globally(0)
    generator, seen = np.random.default_rng(0), [deepcopy(env.restart(1))]
    _check_arrays(trial, env, seen[0], (env.num_envs,))
    lengths = np.zeros(env.num_envs, int)
    for _ in range(STEPS):
        step = env.step_arrays(env.spaces.actions.draw(env.num_envs, seen[-1].get("action_mask"), generator))
        _check_step(trial, env, step)
        seen.append(deepcopy(step.observation | {"reward": step.reward, "terminated": step.terminated}))
        lengths += 1
        ended, episodes = np.flatnonzero(step.terminated | step.truncated).tolist(), env.take_episodes()
        trial.require(
            sorted((it.env_index, it.length) for it in episodes)
            == [(index, lengths[index]) for index in ended],
            "does not count its episodes: call `tally(raw_rewards, ended)` once in each step.",
        )
        lengths[ended] = 0
    return seen


def _check_step(trial: Trial, env: VectorEnv, step: Step) -> None:
    _check_arrays(trial, env, step.observation, (env.num_envs,))
    for name in ("reward", "terminated", "truncated"):
        shape = getattr(getattr(step, name), "shape", None)
        trial.require(
            shape == (env.num_envs,), f"should give {name} as an array [environments], not of shape {shape}."
        )
    trial.require(np.isfinite(step.reward).all(), "gives a reward that is not finite.")
    if step.final.keys() == step.observation.keys():
        return _check_arrays(trial, env, step.ends()[1], (int((step.terminated | step.truncated).sum()),))
    trial.require(
        set(step.final) == set((step.terminated | step.truncated).nonzero()[0]),
        "should give in `final` the last observation of exactly those episodes that have ended.",
    )
    for final in step.final.values():
        _check_arrays(trial, env, final, ())
    return None


def _check_arrays(trial: Trial, env: VectorEnv, arrays: Arrays, rows: tuple[int, ...]) -> None:
    found = {key: (array.shape, array.dtype.name) for key, array in arrays.items()}
    expected = {key: ((*rows, *it.shape), np.dtype(it.dtype).name) for key, it in env.spaces.fields.items()}
    trial.require(found == expected, f"gives observations {found}, and its spaces promise {expected}.")
    trial.require(
        all(np.isfinite(it).all() for it in arrays.values()), "gives an observation that is not finite."
    )
