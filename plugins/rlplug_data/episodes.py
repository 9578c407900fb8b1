"""From episodes in the environment's own terms to the arrays that learners take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from rlplug import Array, Experience, HashedText, Spaces, UserError

KEY = "data.path"
ROWS_AT_ONCE = 100_000
Parts = dict[tuple[Any, ...], Any]


class Episodes(NamedTuple):
    """Each part of the observations and of the actions, by its path, for all episodes in turn."""

    observations: Parts
    actions: Parts
    rewards: Array | None
    lengths: Array
    terminated: Array
    place_of_observation: Callable[[int], str]
    place_of_step: Callable[[int], str]
    masks: Array | None = None


def encode(episodes: Episodes, spaces: Spaces) -> Experience:
    if not len(episodes.lengths):
        raise UserError("holds no step whose outcome is known", KEY)
    for path, leaf in spaces.leaves:
        if not isinstance(leaf, HashedText):
            _require_within(leaf, episodes.observations[path], episodes.place_of_observation, "observation")
    for path, leaf, _ in spaces.actions.parts:
        _require_within(leaf, episodes.actions[path], episodes.place_of_step, "action")
    if episodes.rewards is not None and len(bad := np.flatnonzero(~np.isfinite(episodes.rewards))):
        raise UserError(f"{episodes.place_of_step(bad[0])}: the reward is missing or not finite", KEY)
    count = int(episodes.lengths.sum()) + len(episodes.lengths)
    arrays = {key: np.ones((count, *it.shape), it.dtype) for key, it in spaces.fields.items()}
    at_once = ROWS_AT_ONCE // (100 if spaces.has_images else 1)
    for start in range(0, count, at_once):
        rows = slice(start, start + at_once)
        parts = {path: it[rows] for path, it in episodes.observations.items()}
        for key, array in spaces.join(spaces.gather(parts.__getitem__)).items():
            arrays[key][rows] = array
    masks = episodes.observations.get(("action_mask",), episodes.masks)
    if spaces.masked and masks is not None:
        masks = np.reshape(masks, (count, -1))
        masks = np.where(masks.any(1, keepdims=True), masks, 1)  # as an episode's last may not
        arrays["action_mask"] = spaces.actions.encode_masks(masks)
    actions = spaces.actions.encode_parts(episodes.actions)
    return Experience(arrays, actions, episodes.rewards, episodes.lengths, episodes.terminated)


def _require_within(leaf: Any, values: Array, place: Callable[[int], str], what: str) -> None:
    """An observation may overstep the bounds of a Box, as in many environments. An action may not."""
    rows = values.reshape(len(values), *leaf.shape)
    is_good = np.isfinite(rows)
    if not isinstance(leaf, gym.Box):
        first = getattr(leaf, "start", 0)
        count = leaf.n if isinstance(leaf, gym.Discrete) else getattr(leaf, "nvec", 2)
        is_good &= (rows >= first) & (rows < first + count) & (rows == np.round(rows))
    elif what == "action" or leaf.dtype == np.uint8:
        slack = np.nan_to_num(1e-4 * (leaf.high.astype(np.float64) - leaf.low), posinf=0)
        is_good &= (rows >= leaf.low - slack) & (rows <= leaf.high + slack)
    if len(bad := np.flatnonzero(~is_good.reshape(len(rows), -1).all(1))):
        value = np.array2string(rows[bad[0]], threshold=12)
        raise UserError(f"{place(bad[0])}: the {what} {value} is missing, or is not in {leaf}", KEY)
