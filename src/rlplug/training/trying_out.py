"""A first look at an environment: whether it keeps to its API, and what its observations are like."""

from contextlib import closing
from copy import copy
from typing import Any

import numpy as np

from rlplug.contracts.environment import EnvironmentSource, VectorEnv, require_fit
from rlplug.contracts.network import reads_parts
from rlplug.contracts.spaces import Array, Spaces
from rlplug.gradient.transforms.survey import transformed_spaces
from rlplug.recipe.files import Draft
from rlplug.recipe.validation import blame, validate
from rlplug.system.errors import TrainingError, UserError
from rlplug.system.randomness import private_randomness, seed_globally

# A number that moves by less than this share of its size keeps under 10 of float32's 24 bits for it.
SMALL_CHANGE = 2.0**-14


def find_spaces(draft: Draft, source: EnvironmentSource, past: Spaces | None) -> tuple[VectorEnv, Spaces]:
    """A sample of the environment, and what the algorithm will see of it. `past` is what it saw before."""
    with blame(draft, "env.id"):
        sample, origin = try_out(source, finds_origin=past is None)
        if past is not None:
            require_fit(sample.spaces, past.raw)
    with blame(draft):
        return sample, _seen_spaces(draft, sample, origin, past)


def _seen_spaces(draft: Draft, sample: VectorEnv, origin: Array | None, past: Spaces | None) -> Spaces:
    recipe, raw = validate(draft), copy(sample.spaces)
    transforms = recipe.env.settings.transforms
    if transforms and recipe.collector is None:
        raise UserError(
            f"are for gradient algorithms, which {recipe.algorithm.name} is not", "env.transforms"
        )
    if past is not None:
        raw.follow(past.raw)
    elif transforms:
        raw.origin = origin
    is_structured = raw.leaves[0][0] != ()
    if past is None and is_structured and sample.gives_parts and recipe.collector:
        raw.keep_parts()
    spaces = transformed_spaces(raw, transforms) if transforms else raw
    network = validate(draft, spaces).network
    needs_parts = network is not None and reads_parts(network.load())
    if past is not None and (transforms or past.before_transforms):
        require_fit(spaces, past, "env.transforms")
        spaces.follow(past)
        spaces.before_transforms = raw if transforms else None
    elif (
        past is None
        and (needs_parts or is_structured)
        and (transforms or (needs_parts and sample.gives_parts))
    ):
        spaces.keep_parts()
    if needs_parts and not spaces.parts and any(_is_whole_numbers(spaces, *it) for it in spaces.leaves):
        raise UserError("reads parts, which this environment's plugin gives only joined", "network.name")
    if past is None and not transforms and network and network.settings.normalize:
        spaces.origin = origin  # which the normaliser's own mean then hides
    return spaces


def _is_whole_numbers(spaces: Spaces, path: Any, leaf: Any) -> bool:
    return leaf.dtype.kind != "f" and not spaces.image_layout(path)


def try_out(source: EnvironmentSource, finds_origin: bool = False) -> tuple[VectorEnv, Array | None]:
    """One environment, closed again, and any `origin` that its spaces need."""
    try:
        with private_randomness():
            seed_globally(0)
            with closing(source.make(1, cores=1, training=True)) as env:
                seen = _first_step(env, 0)
                return env, _origin(env, seen) if finds_origin and len(seen) else None
    except TrainingError as error:
        raise UserError(str(error)) from error


def _first_step(env: VectorEnv, seed: int) -> Array:
    """The vectors before and after it."""
    actions = np.zeros((env.num_envs, *env.spaces.action.shape), env.spaces.action.dtype)
    first = {key: array.copy() for key, array in env.restart(seed).items()}
    step = env.step_arrays(first["action_mask"].argmax(-1) if "action_mask" in first else actions)
    env.take_episodes()
    vectors = [it["observation"] for it in (first, step.observation) if "observation" in it]
    return np.concatenate(vectors or [np.zeros(0)], dtype=np.float64)


def _origin(env: VectorEnv, seen: Array) -> Array | None:
    """For the elements that change little beside their size, such as a clock's seconds since 1970."""
    limit = abs(seen[0]) * SMALL_CHANGE
    guess = np.where((np.ptp(seen, 0) < limit) & (abs(seen[0]) < 2.0**63), seen[0], 0)
    if not guess.any():
        return None
    plain, shifted = copy(env.spaces), copy(env.spaces)
    shifted.origin = guess
    env.follow_spaces(shifted)
    rests = np.concatenate([_first_step(env, seed) for seed in (0, 1)])
    env.follow_spaces(plain)
    is_needed = (abs(rests).max(0) < limit) & ((np.ptp(rests, 0) > 0) | (limit >= 1))
    return origin if (origin := np.where(is_needed, guess, 0)).any() else None
