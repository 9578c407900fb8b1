"""Tries the transforms on random steps, to learn what they give and what they remember."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDictBase
from torch.utils._pytree import tree_leaves
from torchrl.envs import InitTracker, StepCounter

from rlplug.contracts.space_parts import HashedText, PaddedSet
from rlplug.contracts.spaces import MIN_IMAGE_SIDE, Spaces
from rlplug.contracts.specs import to_space, to_spec
from rlplug.gradient.transforms.pipeline import Pipeline
from rlplug.gradient.transforms.stand_in import KEY, entry_names
from rlplug.system.errors import UserError
from rlplug.system.randomness import private_randomness, seed_globally


def transformed_spaces(raw: Spaces, named: Sequence[Any]) -> Spaces:
    """What the algorithm sees. Counters, and new entries that are made of rewards, are bookkeeping."""
    if raw.actions.is_nested or any(isinstance(leaf, HashedText | PaddedSet) for _, leaf in raw.leaves):
        raise UserError(
            "work on tensors, and so take no text, sets, or actions that are a Dict or Tuple", KEY
        )
    try:
        pipeline, other = (tried_pipeline(raw, named, 2, reward) for reward in (1.0, -2.0))
        paid, punished = pipeline.latest, other.latest
        own = {entry_names(raw)[path]: leaf for path, leaf in raw.leaves}
        counters = {(key,) for it in pipeline.transform for key in _counter_keys(it)}
        leaves = {}
        for key, spec in pipeline.env.observation_spec_unbatched.items(True, True):
            path = key if isinstance(key, tuple) else (key,)
            if not torch.equal(paid[key], punished[key]):
                if path in own:
                    raise UserError(f"make {key!r} depend on rewards, which `agent.act` is not given")
            elif path not in counters:
                leaves[path] = own[path] if path in own and spec == to_spec(own[path]) else _space(key, spec)
        spec = pipeline.env.action_spec_unbatched
        actions = raw.action_space if spec == to_spec(raw.action_space) else to_space(spec, is_action=True)
        if not leaves or (raw.masked and actions != raw.action_space):
            raise UserError("change actions that have a mask" if leaves else "leave no observation")
        spaces = Spaces(_nested(leaves), actions, masked=raw.masked)
        spaces.before_transforms = raw
        pipeline.arrays(spaces, paid, {})
        pipeline.action(spaces, torch.from_numpy(np.zeros((2, *spaces.action.shape), spaces.action.dtype)))
        _require_transferable(pipeline, named)
    except UserError as error:
        raise UserError(str(error), KEY) from error
    except Exception as error:
        entries = ", ".join(repr(".".join(it)) for it in entry_names(raw).values())
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"fail on this environment, whose entries are {entries}: {cause}", KEY) from error
    return spaces


def tried_pipeline(raw: Spaces, named: Sequence[Any], rows: int, reward: float = 0) -> Pipeline:
    """One that has taken two steps, so that it has made all of its buffers."""
    with private_randomness():
        seed_globally(0)
        pipeline, goes_on = Pipeline(raw, named, rows), torch.zeros(rows, dtype=torch.bool)
        pipeline.reset(_sample(raw, rows, 0))
        for seed in (1, 2):
            pipeline.latest = pipeline.latest.copy().set("action", pipeline.env.action_spec.zero())
            pipeline.step(_sample(raw, rows, seed), torch.full((rows,), reward), goes_on, goes_on)
    return pipeline


def learned_keys(raw: Spaces, named: Sequence[Any]) -> list[str]:
    """The state that outlasts an episode. The rest has a row for each environment."""
    few, more = (tried_pipeline(raw, named, rows).transform.state_dict() for rows in (2, 3))
    return [key for key in few if _shapes(few[key]) == _shapes(more[key])]


def _require_transferable(trained: Pipeline, named: Sequence[Any]) -> None:
    raw, state = trained.raw, trained.transform.state_dict()
    loaded = Pipeline(raw, named, 2)
    loaded.reset(_sample(raw, 2, 3))
    loaded.transform.load_state_dict(
        {key: deepcopy(state[key]) for key in learned_keys(raw, named)}, strict=False
    )

    def first_entries(pipeline: Pipeline) -> TensorDictBase:
        with private_randomness():
            seed_globally(0)
            pipeline.freeze()
            return pipeline.reset(_sample(raw, 2, 4))

    if not (first_entries(trained) == first_entries(loaded)).all():
        raise UserError(
            "learn something that a saved agent would lack. Keep it in buffers or in `get_extra_state`, "
            "once for all environments."
        )


def _sample(raw: Spaces, rows: int, seed: int) -> dict[str, torch.Tensor]:
    (space := deepcopy(raw.observation_space)).seed(seed)
    arrays = raw.encode([space.sample() for _ in range(rows)])
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _counter_keys(transform: Any) -> list[Any]:
    if isinstance(transform, StepCounter):
        return list(transform.step_count_keys)
    return list(transform.init_keys) if isinstance(transform, InitTracker) else []


def _space(key: Any, spec: Any) -> Any:
    space = to_space(spec)
    if isinstance(space, gym.Box) and space.dtype != np.uint8 and len(space.shape) > 1:
        as_bytes = gym.Box(0, 255, space.shape, np.uint8)
        if min(space.shape[-2:]) >= MIN_IMAGE_SIDE and Spaces(as_bytes, gym.Discrete(2)).has_images:
            if not space.is_bounded():
                raise UserError(f"leave the image {key!r} without bounds. Use network.normalize for that.")
            return as_bytes
    return space


def _nested(leaves: dict[tuple[str, ...], Any]) -> Any:
    if () in leaves:
        return leaves[()]
    names = dict.fromkeys(path[0] for path in leaves)
    return gym.Dict(
        {name: _nested({path[1:]: it for path, it in leaves.items() if path[0] == name}) for name in names}
    )


def _shapes(state: Any) -> list[Any]:
    return [it.shape for it in tree_leaves(state) if torch.is_tensor(it)]
