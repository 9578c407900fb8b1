"""Brings the contents of a checkpoint up to the current format."""

import re
from typing import Any

import numpy as np

from rlplug.contracts.spaces import Spaces

# Planners of format 2 saved a NumPy truth value, for which torch's safe loader needs these.
NUMPY_SCALARS: list[Any] = [np.bool_().__reduce__()[0], np.dtype, np.dtypes.BoolDType]


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    if contents["format_version"] < 3:
        contents["spaces"] |= _scales_of_format_2(contents["spaces"])
        learners = [contents.get("learner"), *(it["state"] for it in contents.get("learners", ()))]
        for state in [contents["agent"], *(it.get("algorithm") for it in learners if isinstance(it, dict))]:
            if isinstance(state, dict):
                _add_scales_of_normalizers(state)
    return contents


def _add_scales_of_normalizers(state: dict[str, Any]) -> None:
    """They were worked out on each use, from variances that had a floor."""
    for key in [it for it in state if re.search(r"\b(observation|pixels\w*)\.variance$", str(it))]:
        state.setdefault(key.removesuffix("variance") + "scale", (state[key] + 1e-8).rsqrt())


def _scales_of_format_2(data: dict[str, Any]) -> dict[str, Any]:
    """Every image was divided by 255, and an action's bounds counted only if it had both."""
    spaces = Spaces.from_data(data)
    if spaces.action_kind != "continuous":
        return {"pixel_ranges": {}}
    box: Any = spaces.action_space
    has_both = box.bounded_below & box.bounded_above
    low, high = np.where(has_both, box.low, -1.0), np.where(has_both, box.high, 1.0)
    radius = high / 2 - low / 2
    scale = (high / 2 + low / 2).tolist(), np.where(radius > 1e30, 1.0, radius).tolist()
    return {"pixel_ranges": {}, "action_scale": scale}
