"""Changes an environment that has been made, for a curriculum."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import VectorWrapper

from rlplug import UserError, suggest


def set_values(env: Any, values: Mapping[str, Any]) -> None:
    """Through a method `set_NAME` if there is one, and else by assigning to the attribute."""
    layers = [env]
    while isinstance(layers[-1], Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    for name, value in deepcopy(dict(values)).items():
        if setters := [it for it in layers if f"set_{name}" in dir(it)]:
            getattr(setters[0], f"set_{name}")(value)
        elif owners := [it for it in layers if name in dir(it)]:
            setattr(owners[-1], name, value)
        else:
            known = [key for key in dir(layers[-1]) if not key.startswith("_")]
            raise UserError(
                f"the environment has no attribute {name!r}, and no method set_{name}. "
                f"{suggest(name, known, listed=0)}",
                "curriculum.stages",
            )
