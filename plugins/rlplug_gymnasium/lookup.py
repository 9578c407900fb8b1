"""From an id to its registration, with advice where that fails."""

import sys
from importlib import import_module
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlplug import UserError, suggest

EXTRAS = ("box2d", "mujoco")


def find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.strip().rpartition(":")
    if module:
        _import(module)
    registry = gymnasium.registry
    if name in registry:
        return registry[name]
    alike = [spec for spec in registry.values() if spec.id.lower() == name.lower()]
    if len(alike) == 1:
        return alike[0]
    stem = name.lower().rpartition("-v")[0] or name.lower()
    versions = [spec for spec in registry.values() if spec.id.lower().rpartition("-v")[0] == stem]
    if versions:
        advice = f"Did you mean {max(versions, key=lambda spec: spec.version or 0).id!r}?"
    else:
        advice = suggest(name, registry) or 'For one of your own, write "my_module:MyEnv-v0".'
    raise UserError(f"Gymnasium has no environment {name!r}. {advice}")


def _import(module: str) -> None:
    # Last on the path, so that a stray file in this folder cannot take the place of a library.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if not all(part.isidentifier() for part in module.replace("-", "_").split(".")):
        raise UserError(f'{module!r} is not the name of a module. Write "my_module:MyEnv-v0".')
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        advice = " Leave out the .py." if module.endswith(".py") else ""
        raise UserError(
            f"cannot import {module!r} from {folder} or the installed packages: {error}.{advice}"
        ) from error


def missing_dependency(spec: EnvSpec, error: Exception) -> UserError:
    for extra in EXTRAS:
        if str(spec.entry_point).startswith(f"gymnasium.envs.{extra}."):
            return UserError(f'{spec.id} needs the {extra} extra. Run: pip install "gymnasium[{extra}]"')
    return UserError(f"{spec.id} needs a package that is not installed: {error}")
