"""Gymnasium spaces as plain data, for checkpoints."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug.contracts.space_parts import is_text


def space_to_data(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.Dict):
        return {"type": "Dict", "spaces": {key: space_to_data(inner) for key, inner in space.items()}}
    if isinstance(space, gym.Tuple):
        return {"type": "Tuple", "spaces": [space_to_data(inner) for inner in space]}
    if isinstance(space, gym.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, gym.Sequence):
        return {"type": "Sequence", "space": space_to_data(space.feature_space), "stack": space.stack}
    if is_text(space):
        return {"type": "Text"}
    dtype = space.dtype.name
    if isinstance(space, gym.Box):
        low, high = (
            (side.flat[0] if (side == side.flat[0]).all() else side).tolist()
            for side in (space.low, space.high)
        )
        return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}
    if isinstance(space, gym.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    return {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}


def space_from_data(data: dict[str, Any]) -> gym.Space[Any]:
    match data["type"]:
        case "Dict":
            # A list of pairs keeps its order, which fixes the layout of the flat vector.
            return gym.Dict([(key, space_from_data(inner)) for key, inner in data["spaces"].items()])
        case "Tuple":
            return gym.Tuple(map(space_from_data, data["spaces"]))
        case "MultiBinary":
            return gym.MultiBinary(data["n"])
        case "Sequence":
            return gym.Sequence(space_from_data(data["space"]), stack=data["stack"])
        case "Text":
            return gym.Text(100)  # only a sample heeds its length and letters
        case "Box":
            low, high = (np.full(data["shape"], data[side], data["dtype"]) for side in ("low", "high"))
            return gym.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return gym.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
    return gym.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
