"""Makes one copy of the environment that an `[env]` table describes."""

import sys
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlplug import UserError, as_table, variables_in, with_variables
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.contract import Checked, Earnings
from rlplug_gymnasium.env_pool import Pool
from rlplug_gymnasium.lookup import find_environment, find_wrapper, missing_dependency
from rlplug_gymnasium.normalizers import refuse_normalizers


def is_torchrl(env: Any) -> bool:
    return "torchrl.envs" in sys.modules and isinstance(env, sys.modules["torchrl.envs"].EnvBase)


def has_several_agents(env: Any) -> bool:
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, module.AECEnv | module.ParallelEnv)


def is_batched(env: Any) -> bool:
    """A Gymnasium `VectorEnv`, or a simulator with its members, as Isaac Lab's."""
    if is_torchrl(env):
        return False
    owners = env, env.unwrapped if isinstance(env, gymnasium.Env) else None
    return any(hasattr(it, "num_envs") and hasattr(it, "single_action_space") for it in owners)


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
        origin = self.origin
        if isinstance(origin, EnvSpec):
            self.takes_num_envs = settings.vectorized or origin.entry_point is None
            if self.takes_num_envs and origin.vector_entry_point is None:
                raise UserError(
                    f"{origin.id} has no batched form of its own. Leave this key out.", "env.vectorized"
                )
        else:
            self.takes_num_envs = _takes(origin, "num_envs") and "num_envs" not in settings.kwargs

    def __call__(self, num_envs: int = 1) -> Any:
        """A Gymnasium environment with its wrappers, a TorchRL one, or a batch."""
        env = self._bare(num_envs)
        try:
            if has_several_agents(env):
                return self._wrap_for_several(env)
            for key in ("agent_groups", "self_play", "opponent"):
                if getattr(self.settings, key):
                    raise UserError(f"is for several agents, and {self.settings.id} has one", f"env.{key}")
            if is_batched(env):
                return self._checked_batch(env)
            if self.settings.vectorized and not is_torchrl(env):
                raise UserError(f"{self.settings.id} makes one environment, and no batch", "env.vectorized")
            if not is_torchrl(env):
                return self._wrap(env)
            if self.wrappers:
                raise UserError("do not fit a TorchRL environment. Give it transforms.", "env.wrappers")
            self._refuse_normalizers(env, "env.id")
            return env
        except BaseException:
            close(env)
            raise

    def _wrap_for_several(self, env: Any) -> Any:
        for key in ("subprocess", "single_instance", "transforms", "vectorized"):
            if getattr(self.settings, key):
                advice = " For more cores, set trainer.devices." * (key == "subprocess")
                raise UserError(f"is not for environments with several agents.{advice}", f"env.{key}")
        for _, wrapper, table in self.wrappers:
            env = wrapper(env, **_arguments(table, "env.wrappers"))
        return env

    def _checked_batch(self, env: Any) -> Any:
        if self.wrappers:
            raise UserError(
                "are for single environments. Wrap a batch in the function that makes it.", "env.wrappers"
            )
        if self.settings.max_episode_steps and not self._limits_itself:
            raise UserError(
                "must be an argument of a batched simulator, which ends its episodes itself",
                "env.max_episode_steps",
            )
        self._refuse_normalizers(env, "env.id")
        return env

    @property
    def _limits_itself(self) -> bool:
        origin = self.origin
        is_able = isinstance(origin, EnvSpec) or getattr(origin, "func", None) is Pool
        return self.takes_num_envs and (is_able or _takes(origin, "max_episode_steps"))

    def _bare(self, num_envs: int) -> Any:
        origin, kwargs = self.origin, _arguments(self.settings.kwargs, "env.kwargs")
        own: Any = {"num_envs": num_envs} if self.takes_num_envs else {}
        if self.settings.max_episode_steps and self._limits_itself:
            own["max_episode_steps"] = self.settings.max_episode_steps
        try:
            if not isinstance(origin, EnvSpec):
                return origin(**kwargs | own)
            if self.takes_num_envs:
                return gymnasium.make_vec(origin, vectorization_mode="vector_entry_point", **kwargs | own)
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


def _takes(function: Any, argument: str) -> bool:
    try:
        return argument in signature(function).parameters
    except ValueError:  # it is written in C
        return False


def _arguments(table: dict[str, Any], key: str) -> dict[str, Any]:
    """Python joins an accent to its letter in a parameter's name."""
    return {unicodedata.normalize("NFKC", name): it for name, it in with_variables(table, key).items()}
