"""Says how an environment breaks Gymnasium's API."""

import reprlib
import warnings
from inspect import signature
from typing import Any

import gymnasium

from rlplug import Spaces, TrainingError


def broken(name: str, how: str) -> TrainingError:
    return TrainingError(f"{name} breaks Gymnasium's API: {how}")


def _shown(value: Any) -> str:
    return f"{len(value)} values" if isinstance(value, tuple) else reprlib.repr(value)


class Checked(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks the form of every result, at less cost than the two wrappers of Gymnasium that it replaces."""

    def __init__(self, env: Any, name: str) -> None:
        self._name = name
        if not isinstance(env, gymnasium.Env):
            raise broken(name, f"it should make one `gymnasium.Env` or TorchRL `EnvBase`, not {_shown(env)}.")
        for attribute in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, attribute, None), gymnasium.Space):
                raise broken(name, f"its {attribute} should be from `gymnasium.spaces`, not {_shown(space)}.")
        try:
            signature(env.reset).bind(seed=None, options=None)
        except TypeError:
            raise broken(name, "it should define `reset(self, *, seed=None, options=None)`.") from None
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result: Any = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
            raise broken(self._name, f"reset should return (observation, info dict), not {_shown(result)}.")
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            rule = "step should return (observation, reward, terminated, truncated, info)"
            raise broken(self._name, f"{rule}, not {_shown(result)}.") from None
        if type(reward) is not float:
            reward = self._number(reward, "the reward should be one number")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = bool(self._number(terminated, "terminated should be True or False"))
            truncated = bool(self._number(truncated, "truncated should be True or False"))
        if not isinstance(info, dict):
            raise broken(self._name, f"the info that step returns should be a dict, not {_shown(info)}.")
        return observation, reward, terminated, truncated, info

    def _number(self, value: Any, rule: str) -> float:
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise broken(self._name, f"{rule}, not {reprlib.repr(value)}.") from None


class Earnings(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Counts an environment's own rewards, under wrappers that may change them."""

    _earned = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._earned += float(result[1])
        return result

    def take_earnings(self) -> float:
        earned, self._earned = self._earned, 0.0
        return earned


def check_observation(name: str, spaces: Spaces, observation: Any) -> None:
    """Too slow for every step: it sees the first observations, and any that could not be encoded."""
    try:
        outside = spaces.check(observation)
    except ValueError as error:
        raise broken(name, str(error)) from None
    for where in outside:
        warnings.warn(f"{name}: {where} is outside the bounds of its space.", stacklevel=1)
