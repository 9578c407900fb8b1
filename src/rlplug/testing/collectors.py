"""Does a collector give the steps that were taken?"""

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase

from rlplug.contracts.collector import Collector
from rlplug.contracts.compiler import Function, Recording
from rlplug.contracts.environment import VectorEnv
from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.contracts.step import Step
from rlplug.gradient.actor import collector_task
from rlplug.gradient.recording.function import Options, Part
from rlplug.plugins.records import CompilerPlugin, Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.validation import validate
from rlplug.testing.trial import Overrides, Trial, are_equal, checkpoint_of, undisturbed

GROUPS, COPIES, SEGMENT, SEGMENTS, SEED = 2, 2, 5, 4, 3
ROLES = {"total": ", one of `task.memory_keys`", ("next", "value"): ", one of `task.next_keys`"}


class Clocks(VectorEnv):
    """Each copy shows its seed and the time, and pays the action. The seed is also an episode's length."""

    def __init__(self) -> None:
        super().__init__(Spaces(gym.Box(0, 100, (2,)), gym.Discrete(3)), COPIES)
        self.shown = np.zeros((COPIES, 2), np.float32)

    def reset_arrays(self, seed: int | None) -> Arrays:
        self.shown[:, 0], self.shown[:, 1] = (seed or 0) + np.arange(COPIES), 0
        return {"observation": self.shown}

    def step_arrays(self, actions: Array) -> Step:
        self.shown[:, 1] += 1
        lasts, (seeds, times) = self.shown.copy(), self.shown.T
        ended = times >= seeds
        self.shown[ended, 1] = 0
        self.tally(actions, ended)
        flags = ended & (seeds % 2 == 0), ended & (seeds % 2 == 1)
        return Step({"observation": self.shown}, actions.astype(float), *flags, {"observation": lasts})

    def save_simulators(self) -> bytes:
        return pickle.dumps(self.shown)

    def load_simulators(self, saved: bytes) -> bool:
        self.shown = pickle.loads(saved)
        return True


class Adding(TensorDictModuleBase):
    """It remembers the sum of the times that it has seen in the episode, and its value is twice that."""

    traceable = True
    in_keys, out_keys = ["observation", "is_init"], ["action", "value", ("next", "total")]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        time = data["observation"][:, 1:]
        total = time + data.get("total", 0 * time) * ~data["is_init"]
        return data.update({"action": time[:, 0].long() % 3, "value": 2 * total, "next": {"total": total}})


def _reusing(recording: Recording) -> Function:
    """As the fast compilers do, it gives its results in the same tensors each time."""
    function, kept = recording.in_python(), list[torch.Tensor]()

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results = function(inputs)
        kept[:] = kept or [it.clone() for it in results]
        return [own.copy_(it) for own, it in zip(kept, results, strict=True)]

    return call


def check_collector(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    """Compares its segments with the known ones of a recurrent policy, also across a resume."""
    trial = Trial("collector", plugin, overrides, plugins)
    names = trial.harness() | {"collector.name": trial.plugin.name, "env.id": "none needed"}
    choice: Any = validate(trial.draft({}, names)).collector

    def make() -> Collector:
        policy = Part(
            "policy",
            [Adding()],
            Options([CompilerPlugin(name="", summary="", implementation=_reusing)], is_watched=False),
        )
        task = collector_task([Clocks() for _ in range(GROUPS)], policy, SEGMENT, next_keys=["value"])
        (collector := choice.load()(choice.settings, task)).restart(SEED)
        return collector

    with undisturbed():
        collector, restored = make(), make()
        for expected in _known_steps().split(SEGMENT, 1):
            trial.require(
                collector.fill(bool), "says in `fill` that it has stopped, though no signal has come."
            )
            _compare(trial, collector.collect(), expected)
        with checkpoint_of(trial, _Holder(collector)) as load:
            load(holder := _Holder(restored))
        trial.require(
            not holder.is_restored or are_equal(restored.collect().to_dict(), collector.collect().to_dict()),
            "collects differently once its state has been saved and loaded.",
        )


class _Holder:
    def __init__(self, collector: Collector) -> None:
        self.collector, self.state_dict, self.is_restored = collector, collector.state_dict, False

    def load_state_dict(self, state: Any) -> None:
        self.is_restored = self.collector.load_state_dict(state) is not False


def _known_steps() -> Any:
    seeds = (SEED + torch.arange(GROUPS * COPIES))[:, None, None].expand(-1, SEGMENT * SEGMENTS, 1)
    times = torch.arange(SEGMENT * SEGMENTS)[:, None] % seeds
    done = times + 1 == seeds

    def seen(time: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"observation": torch.cat([seeds, time], -1).float(), "value": time * (time + 1.0)}

    flags = {"done": done, "terminated": done & (seeds % 2 == 0), "truncated": done & (seeds % 2 == 1)}
    now = {"action": times[..., 0] % 3, "is_init": times == 0, "total": times * (times - 1) / 2}
    return TensorDict(
        seen(times) | now | {"next": seen(times + 1) | flags | {"reward": (times % 3).float()}},
        times.shape[:2],
    )


def _compare(trial: Trial, segment: Any, expected: Any) -> None:
    trial.require(segment.shape == expected.shape, f"gives a segment {segment.shape}, not {expected.shape}.")
    unused = {"total": expected["is_init"], ("next", "value"): expected["next", "terminated"]}
    for key, known in expected.items(True, True):
        found = segment.get(key, None)
        trial.require(found is not None, f"gives segments without {key!r}{ROLES.get(key, '')}.")
        trial.require(
            (found.shape, found.dtype) == (known.shape, known.dtype),
            f"gives {key!r} as {found.dtype} {list(found.shape)}, not {known.dtype} {list(known.shape)}.",
        )
        wrong = (found != known) & ~unused.get(key, torch.tensor(False))
        if places := wrong.nonzero().tolist():
            place = tuple(places[0])
            trial.require(
                False,
                f"gives {found[place]} for {key!r} in row {place[0]} at step {place[1]}, not {known[place]}. "
                "Does it copy what an environment or an actor gives, before their next call overwrites it?",
            )
