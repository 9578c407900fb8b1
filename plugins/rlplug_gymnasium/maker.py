"""Makes one copy of the environment that an `[env]` table describes."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlplug import UserError
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.contract import Checked, Earnings
from rlplug_gymnasium.lookup import find_environment, find_wrapper, missing_dependency


def is_torchrl(env: Any) -> bool:
    return "torchrl.envs" in sys.modules and isinstance(env, sys.modules["torchrl.envs"].EnvBase)


def close(env: Any) -> None:
    if is_torchrl(env):
        env.close(raise_if_closed=False)  # one that was never reset counts as closed
    elif hasattr(env, "close"):
        env.close()


class Maker:
    def __init__(self, settings: GymnasiumSettings, function: Callable[..., Any] | None) -> None:
        self.settings = settings
        self.origin = function or find_environment(settings.id)
        tables = [{"name": it} if isinstance(it, str) else dict(it) for it in settings.wrappers]
        self.wrappers = [
            (name := table.pop("name"), partial(find_wrapper(name), **table)) for table in tables
        ]

    def __call__(self) -> Any:
        """A Gymnasium environment with its wrappers, or a TorchRL one."""
        env = self._bare()
        try:
            if not is_torchrl(env):
                return self._wrap(env)
            if self.wrappers:
                raise UserError("do not fit a TorchRL environment. Give it transforms.", "env.wrappers")
            return env
        except BaseException:
            close(env)
            raise

    def _bare(self) -> Any:
        origin, kwargs = self.origin, self.settings.kwargs
        try:
            if not isinstance(origin, EnvSpec):
                return origin(**kwargs)
            # Gymnasium's own wrappers would trip over a broken environment before `Checked` saw it.
            bare = replace(origin, order_enforce=False, max_episode_steps=None, additional_wrappers=())
            return gymnasium.make(bare, disable_env_checker=True, **kwargs)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise missing_dependency(self.settings.id, origin, error) from error
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            problem = f"{type(error).__name__}: {error}"
            if kwargs:
                raise UserError(f"{self.settings.id} refuses them: {problem}", "env.kwargs") from error
            if isinstance(error, TypeError):  # it needs arguments, or is no Gymnasium environment
                raise UserError(f"{self.settings.id} cannot be made: {problem}") from error
            raise

    def _wrap(self, env: Any) -> gymnasium.Env[Any, Any]:
        env = Checked(env, self.settings.id)
        is_replaced = "max_episode_steps" in self.settings.kwargs  # which `gymnasium.make` has applied
        usual = None if is_replaced else getattr(self.origin, "max_episode_steps", None)
        if limit := self.settings.max_episode_steps or usual:
            env = gymnasium.wrappers.TimeLimit(env, limit)
        for registered in getattr(self.origin, "additional_wrappers", ()):
            env = load_env_creator(registered.entry_point)(env=env, **registered.kwargs)
        if not self.wrappers:
            return env
        env = Earnings(env)
        for name, wrapper in self.wrappers:
            try:
                env = wrapper(env)
            except Exception as error:
                raise UserError(f"{name} raised {type(error).__name__}: {error}", "env.wrappers") from error
        return Checked(env, f"{self.settings.id}, with its wrappers,")
