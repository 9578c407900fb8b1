"""A first look at an environment: whether it keeps to its API, and what its observations are like."""

from contextlib import closing
from copy import copy

import numpy as np

from rlplug.contracts.environment import EnvironmentSource, VectorEnv, require_fit
from rlplug.contracts.network import needs_parts
from rlplug.contracts.spaces import Array, Spaces, is_large_discrete
from rlplug.gradient.transforms.survey import transformed_spaces
from rlplug.recipe.checking import blame
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.recipe.validation import validate
from rlplug.system.errors import TrainingError, UserError
from rlplug.system.randomness import private_randomness, seed_globally

# A number that moves by less than this share of its size keeps under 10 of float32's 24 bits for it.
SMALL_CHANGE = 2.0**-14
STEPS_THAT_SHOW_SETS = 300


def find_spaces(draft: Draft, source: EnvironmentSource, past: Spaces | None) -> tuple[VectorEnv, Spaces]:
    """A sample of the environment, and what the algorithm will see of it. `past` is what it saw before."""
    recipe = validate(draft)
    if not recipe.has_environment:
        with blame(draft, "env.id"):
            if recipe.data is None or (recipe.algorithm.settings.uses_data != "only" and recipe.network):
                raise UserError(f"is missing, and {recipe.algorithm.name} needs an environment to play in")
            source.follow_spaces(past or recipe.data.load()(recipe.data.settings).spaces())
    with blame(draft, "env.id"):
        sample, origin = try_out(source, finds_origin=past is None, recipe=recipe)
        if past is not None:
            require_fit(sample.spaces, past.raw)
    for key, value in sample.settled.items():
        draft.override(f"env.{key}", value, draft.origin(f"env.{key}"))
    for key in sample.suggested.keys() - draft.tables["env"].keys():
        draft.override(f"env.{key}", sample.suggested[key], draft.source)
    with blame(draft):
        if sample.spaces.groups:
            return sample, past or _spaces_of_groups(draft, sample.spaces)
        return sample, _seen_spaces(draft, sample, origin, past)


def _spaces_of_groups(draft: Draft, spaces: Spaces) -> Spaces:
    for name, recipe in validate(draft, spaces).groups.items():
        if any(needs_parts(it.load()) for it in (recipe.network, recipe.critic) if it):
            spaces.groups[name].keep_parts()
    return spaces


def _seen_spaces(draft: Draft, sample: VectorEnv, origin: Array | None, past: Spaces | None) -> Spaces:
    recipe, raw = validate(draft), copy(sample.spaces)
    transforms = recipe.env.settings.transforms
    if transforms and recipe.collector is None:
        raise UserError(
            f"are for gradient algorithms, which {recipe.algorithm.name} is not", "env.transforms"
        )
    if raw.sets and recipe.collector is None:
        raise UserError(f"has a set in its observation, which {recipe.algorithm.name} cannot read", "env.id")
    if past is not None:
        raw.follow(past.raw)
    elif transforms:
        raw.origin = origin
    if raw.sets and (largest := recipe.env.settings.largest_set):
        raw = raw.changed(largest_set=largest)
    is_structured = raw.leaves[0][0] != ()
    if past is None and is_structured and sample.gives_parts and recipe.collector:
        raw.keep_parts()
    spaces = transformed_spaces(raw, transforms) if transforms else raw
    resolved = validate(draft, spaces)
    read_parts = [needs_parts(it.load()) for it in (resolved.network, resolved.critic) if it]
    needs_numbers = any(read_parts) and any(
        leaf.dtype.kind != "f" and path in spaces.spans for path, leaf in spaces.leaves
    )
    if past is not None and (transforms or past.before_transforms):
        require_fit(spaces, past, "env.transforms")
        spaces.follow(past)
        spaces.before_transforms = raw if transforms else None
    elif (
        past is None
        and (transforms or sample.gives_parts)
        and (is_structured or needs_numbers)
        and recipe.collector
    ):
        spaces.keep_parts()
    if needs_numbers and not spaces.parts:
        raise UserError("reads parts, which this environment's plugin gives only joined", "network.name")
    if past is None and not transforms and resolved.network:
        if resolved.network.settings.normalize:
            spaces.origin = origin  # which the normaliser's own mean then hides
        if all(read_parts) and any(is_large_discrete(leaf) for _, leaf in spaces.leaves):
            spaces = spaces.changed(is_compact=True)
    return spaces


def try_out(
    source: EnvironmentSource, finds_origin: bool = False, recipe: Recipe | None = None
) -> tuple[VectorEnv, Array | None]:
    """One environment, closed again, and any `origin` that its spaces need. It tries a `recipe`'s stages."""
    try:
        with private_randomness():
            seed_globally(0)
            with closing(source.make(1, cores=1, training=True)) as env:
                if env.spaces.sets and not env.spaces.groups:
                    _make_room_for_sets(env)
                seen = _first_step(env, 0)
                origin = _origin(env, seen) if finds_origin and len(seen) else None
                for stage in recipe.curriculum.stages if recipe and recipe.curriculum else ():
                    env.change(stage.set)
                    _first_step(env, 0)
                return env, origin
    except TrainingError as error:
        raise UserError(str(error)) from error


def _make_room_for_sets(env: VectorEnv) -> None:
    """A Sequence states no largest size, so a short random play has to show it."""
    own = copy(env.spaces)
    env.follow_spaces(own.for_acting(None))
    seen, largest = env.restart(0), 0
    for _ in range(STEPS_THAT_SHOW_SETS):
        largest = max(largest, *(int(seen[key][..., 0].sum(1).max()) for key in own.sets))
        seen = env.step_arrays(own.actions.draw(env.num_envs, seen.get("action_mask"))).observation
    env.follow_spaces(own.changed(largest_set=max(own.largest_set, 2 * largest)))


def _first_step(env: VectorEnv, seed: int) -> Array:
    """The vectors before and after it."""
    first = {key: array.copy() for key, array in env.restart(seed).items()}
    step = env.step_arrays(env.spaces.actions.first(env.num_envs, first.get("action_mask")))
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
