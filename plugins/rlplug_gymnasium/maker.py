"""Makes one copy of the environment that an `[env]` table describes."""

import sys
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlplug import UserError, as_table, variables_in, with_variables
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.contract import Checked, Earnings
from rlplug_gymnasium.lookup import find_environment, find_wrapper, missing_dependency
from rlplug_gymnasium.normalizers import refuse_normalizers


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
        tables = map(as_table, settings.wrappers)
        self.wrappers = [(name := table.pop("name"), find_wrapper(name), table) for table in tables]
        self.is_stock = (
            str(getattr(self.origin, "entry_point", "")).startswith("gymnasium.envs.")
            and not settings.named_code()
            and not getattr(self.origin, "additional_wrappers", ())
        )
        """Whether all its code is Gymnasium's own, so that an episode follows from its seed."""
        self.has_secrets = any(variables_in([tables, *settings.kwargs.values()]))

    def __call__(self) -> Any:
        """A Gymnasium environment with its wrappers, or a TorchRL one."""
        env = self._bare()
        try:
            if not is_torchrl(env):
                return self._wrap(env)
            if self.wrappers:
                raise UserError("do not fit a TorchRL environment. Give it transforms.", "env.wrappers")
            self._refuse_normalizers(env, "env.id")
            return env
        except BaseException:
            close(env)
            raise

    def _bare(self) -> Any:
        origin, kwargs = self.origin, _arguments(self.settings.kwargs, "env.kwargs")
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
        self._refuse_normalizers(env, "env.id")
        if not self.wrappers:
            return env
        env = Earnings(env)
        for name, wrapper, table in self.wrappers:
            arguments = _arguments(table, "env.wrappers")
            try:
                env = wrapper(env, **arguments)
            except Exception as error:
                raise UserError(f"{name} raised {type(error).__name__}: {error}", "env.wrappers") from error
        self._refuse_normalizers(env, "env.wrappers")
        return Checked(env, f"{self.settings.id}, with its wrappers,")

    def _refuse_normalizers(self, env: Any, key: str) -> None:
        if not self.settings.own_normalizers and (self.wrappers or not self.is_stock):
            refuse_normalizers(env, key)


def _arguments(table: dict[str, Any], key: str) -> dict[str, Any]:
    """Python joins an accent to its letter in a parameter's name."""
    return {unicodedata.normalize("NFKC", name): it for name, it in with_variables(table, key).items()}
