"""What the checks share."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlplug.contracts.learner import Learner
from rlplug.contracts.settings import GradientSettings
from rlplug.gradient.algorithm import GradientAlgorithm
from rlplug.plugins.records import AlgorithmPlugin, Plugin
from rlplug.plugins.registry import PluginSource, installed
from rlplug.recipe.files import Draft
from rlplug.recipe.validation import read_draft
from rlplug.runs import plain_data
from rlplug.runs.learner_state import restore, save, unpack
from rlplug.system.console import quiet_libraries
from rlplug.system.randomness import private_randomness

Overrides = Mapping[str, Any] | None


class NonConforming(AssertionError):
    """A plugin does not do what its kind must. The message says what it does instead."""


class HarnessSettings(GradientSettings):
    n_step: int = 1
    """Rewards in a transition."""


class Trial:
    """A plugin under test, and the recipes that try it."""

    def __init__(
        self, kind: str, plugin: str | Plugin, overrides: Overrides, plugins: Iterable[PluginSource]
    ) -> None:
        self.plugins = [*plugins, *([] if isinstance(plugin, str) else [plugin])]
        name = plugin if isinstance(plugin, str) else plugin.name
        self.plugin: Any = installed().including(self.plugins).find(kind, name).plugin
        self.subject = self.plugin.name
        self.overrides = {**self.plugin.trial, **(overrides or {})}

    def draft(
        self, usual: Mapping[str, Any], fixed: Mapping[str, Any], env: Callable[..., Any] | None = None
    ) -> Draft:
        """The plugin's `trial` and the caller's overrides come after `usual`, and before `fixed`."""
        basics = {"run.steps": 1000, "run.threads": 1, "trainer.accelerator": "cpu"}
        draft = read_draft({}, basics | dict(usual), plugins=self.plugins)
        for key, value in [*self.overrides.items(), *fixed.items()]:
            draft.override(key, value, "trial")
        if env is not None:
            draft.use_env(env)
        return draft

    def harness(self, *tables: str) -> dict[str, Any]:
        """Names an algorithm that is never built, for checking a plugin of another kind by itself."""
        defaults: dict[str, Any] = {"runner": {"name": "sync"}} | {table: {} for table in tables}
        self.plugins.append(
            AlgorithmPlugin(
                name="harness",
                summary="",
                implementation=GradientAlgorithm,
                settings=HarnessSettings,
                actions=(),
                defaults=defaults,
            )
        )
        return {"algorithm.name": "harness"}

    def require(self, condition: Any, fault: str) -> None:
        if not condition:
            raise NonConforming(f"{self.subject} {fault}")


@contextmanager
def undisturbed() -> Iterator[None]:
    """Leaves the caller's threads and random state as they were."""
    threads = torch.get_num_threads()
    try:
        with quiet_libraries(), private_randomness():
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def checkpoint_of(trial: Trial, learner: Any) -> Iterator[Callable[[Any], object]]:
    """Saves as a run does. Gives the function that loads the state into another learner or buffer."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            saved = plain_data.unpack(unpack(save(learner, Path(folder), 0)))
        except Exception as error:
            cause = next((line for line in str(error).splitlines() if "Unsupported" in line), repr(error))
            raise NonConforming(
                f"{trial.plugin.name} saves more than tensors and plain Python data: {cause.strip()}"
            ) from error

        def load(other: Learner) -> object:
            return restore(other, saved, Path(folder), is_trusted=True)

        yield load


def are_equal(first: Any, second: Any, tolerance: float = 0) -> bool:
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(
            are_equal(first[key], second[key], tolerance) for key in first
        )
    if isinstance(first, list | tuple):
        return are_equal(dict(enumerate(first)), dict(enumerate(second)), tolerance)
    if isinstance(first, torch.Tensor):
        return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance)
    return bool(first == second)
