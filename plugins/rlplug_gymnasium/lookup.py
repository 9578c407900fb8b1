"""From names to environments and wrappers, with advice where that fails."""

import unicodedata
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlplug import UserError, import_named, suggest
from rlplug_gymnasium.env_pool import Pool

EXTRAS = ("box2d", "mujoco")
# Packages that register their ids when they are imported, by how those ids begin.
PACKAGES = {
    "minigrid": ("minigrid-", "babyai-"),
    "popgym": ("popgym-",),
    "panda_gym": ("panda",),
    "gymnasium_robotics": (
        "fetch",
        "handreach",
        "handmanipulate",
        "pointmaze",
        "antmaze",
        "adroit",
        "franka",
    ),
    "highway_env": ("highway-", "parking-", "merge-", "roundabout-", "intersection-", "racetrack-"),
}


def find_environment(env_id: str) -> EnvSpec | Callable[..., Any]:
    """A registration, or the class or function that the id names."""
    module, _, name = _as_python_reads(env_id).rpartition(":")
    imported = _import(module) if module else None
    if module == "envpool" and not hasattr(imported, name):
        return partial(Pool, name)
    registry = gymnasium.registry
    if not module and name not in registry:
        _register(name)
    if name in registry:
        return registry[name]
    if callable(
        function := reduce(lambda owner, part: getattr(owner, part, None), name.split("."), imported)
    ):
        return function
    if module in ("__main__", "functools") or "<" in name:
        raise UserError(
            f"{env_id} was a function in a script or notebook, and cannot be imported. "
            "Pass it as `env=` to `rlplug.run` or `rlplug.evaluate`."
        )
    alike = [spec for spec in registry.values() if _as_python_reads(spec.id).lower() == name.lower()]
    if len(alike) == 1:
        return alike[0]
    stem = name.lower().rpartition("-v")[0] or name.lower()
    versions = [spec for spec in registry.values() if spec.id.lower().rpartition("-v")[0] == stem]
    if versions:
        advice = f"Did you mean {max(versions, key=lambda spec: spec.version or 0).id!r}?"
    else:
        own = [key for key, value in vars(imported).items() if callable(value)] if imported else []
        advice = suggest(name, [*own, *registry]) or 'For one of your own, write "my_module:MyEnv".'
    raise UserError(f"Gymnasium has no environment {name!r}. {advice}")


def _register(name: str) -> None:
    for package, beginnings in PACKAGES.items():
        if name.lower().startswith(beginnings):
            if not find_spec(package):
                raise UserError(
                    f"Gymnasium has no environment {name!r}. If it is from the package {package}, "
                    f"run: pip install {package.replace('_', '-')}"
                )
            import_module(package)


def find_wrapper(name: str) -> Callable[..., Any]:
    module, _, attribute = _as_python_reads(name).rpartition(":")
    try:
        owner = _import(module or "gymnasium.wrappers")
    except UserError as error:
        raise UserError(str(error), "env.wrappers") from error
    known = {key.lower(): key for key in getattr(owner, "__all__", vars(owner))}
    wrapper = getattr(owner, attribute if module else known.get(attribute.lower(), ""), None)
    if not callable(wrapper):
        advice = suggest(attribute, known.values(), listed=0)
        raise UserError(f"{owner.__name__} has no wrapper {attribute!r}. {advice}", "env.wrappers")
    return wrapper


def _as_python_reads(name: str) -> str:
    """An accent may be typed as a character of its own, which Python joins to its letter in a name."""
    module, colon, attribute = name.strip().rpartition(":")
    return module + colon + unicodedata.normalize("NFKC", attribute)


def _import(module: str) -> ModuleType:
    if not all(part.isidentifier() for part in module.replace("-", "_").split(".")):
        raise UserError(f'{module!r} is not the name of a module. Write "my_module:MyEnv-v0".')
    try:
        return import_named(f"{module}:")
    except ModuleNotFoundError as error:
        advice = " Leave out the .py." if module.endswith(".py") else ""
        raise UserError(
            f"cannot import {module!r} from {Path.cwd()} or the installed packages: {error}.{advice}"
        ) from error


def missing_dependency(env_id: str, origin: Any, error: Exception) -> UserError:
    for extra in EXTRAS:
        if str(getattr(origin, "entry_point", "")).startswith(f"gymnasium.envs.{extra}."):
            return UserError(f'{env_id} needs the {extra} extra. Run: pip install "gymnasium[{extra}]"')
    return UserError(f"{env_id} needs a package that is not installed: {error}")
