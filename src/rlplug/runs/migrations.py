"""Brings the contents of a checkpoint up to the current format."""

from typing import Any

import numpy as np

from rlplug.contracts.spaces import Spaces

# Planners of format 2 saved a NumPy truth value, for which torch's safe loader needs these.
NUMPY_SCALARS: list[Any] = [np.bool_().__reduce__()[0], np.dtype, np.dtypes.BoolDType]


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    if contents["format_version"] < 3:
        contents["spaces"] |= _scales_of_format_2(contents["spaces"])
    return contents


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
