"""Does an add-on have an effect, keep to itself, and resume exactly?"""

from collections.abc import Iterable
from contextlib import closing
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from rlplug.contracts.learner import Team
from rlplug.contracts.settings import GradientSettings
from rlplug.gradient.algorithm import GradientAlgorithm
from rlplug.gradient.recording.function import checking_often
from rlplug.gradient.trunk import Trunk
from rlplug.plugins.records import AlgorithmPlugin, Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.setup import Setup
from rlplug.system.errors import TrainingError, UserError
from rlplug.testing.trial import Overrides, Trial, are_equal, checkpoint_of, undisturbed
from rlplug.training.job import prepare

STEPS = 120
SPACES = gymnasium.spaces.Box(-1, 1, (3,)), gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)


class Noise(gymnasium.Env[Any, Any]):
    """Random observations and rewards, in episodes of seven steps."""

    def __init__(self, kind: int) -> None:
        self.observation_space, self.action_space = deepcopy(SPACES[kind]), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        self.time += 1
        return self.observation_space.sample(), self.np_random.normal(), self.time == 7, False, {}


class RewardLoss(nn.Linear):
    def forward(self, batch: TensorDictBase) -> Any:
        guess = super().forward(self.trunk(batch.copy())["features"])  # type: ignore[operator]
        return {"loss": (guess - batch["next", "reward"]).square().mean()}


class GuessesRewards(GradientAlgorithm):
    """The least that an add-on can be tried on."""

    traceable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunk = Trunk(setup)
        self.loss = RewardLoss(trunk.size, 1)
        self.loss.trunk = trunk
        self.policy = TensorDictSequential(trunk, TensorDictModule(_coin, ["features"], ["action"]))


def _coin(features: Tensor) -> Tensor:
    return (torch.rand_like(features[..., 0]) < 0.5).long()


def check_addon(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    """Tries it on vectors and on images. It may refuse one of them with `UserError`."""
    trial = Trial("addon", plugin, overrides, plugins)
    trial.plugins.append(
        AlgorithmPlugin(
            name="harness",
            summary="",
            implementation=GuessesRewards,
            settings=GradientSettings,
            actions=("discrete",),
            defaults={"runner": {"name": "sync"}, "network": {"hidden": [8]}, "env": {"num_envs": 2}},
        )
    )
    own = trial.overrides.pop("algorithm.addons", [trial.plugin.name])
    refusals = []
    with undisturbed():
        for kind in range(len(SPACES)):
            usual = {"algorithm.name": "harness", "algorithm.addons": own}
            try:
                setup = prepare(trial.draft(usual, {"env.kwargs.kind": kind}, Noise)).setup
            except UserError as error:
                refusals.append(error)
                continue
            plain = prepare(
                trial.draft(usual, {"env.kwargs.kind": kind, "algorithm.addons": []}, Noise)
            ).setup
            try:
                _check(trial, setup, plain)
            except TrainingError as error:
                trial.require(False, f"fails: {error}")
    trial.require(len(refusals) < len(SPACES), f"takes neither vectors nor images: {refusals[:1]}")


def _check(trial: Trial, setup: Setup, plain: Setup) -> None:
    def start(setup: Setup) -> Any:
        return closing(setup.make_learner(Team()))

    with start(plain) as learner:
        learner.advance(0, STEPS)
        without = deepcopy(learner.agent_state())
    with start(setup) as learner, checking_often():
        parameters = dict(learner.algorithm.rlplug_addons.named_parameters())
        first = deepcopy(parameters)
        learner.advance(0, STEPS)
        metrics, has_effect = learner.report().metrics, not are_equal(learner.agent_state(), without)
        for part in learner.parts:
            trial.require(
                not part.is_at_fault, f"says `traceable = True`, and cannot be recorded: {part.obstacle}."
            )
    trial.require(all(np.isfinite(it[0]) for it in metrics.values()), "gives a number that is not finite.")
    idle = [key[2:] for key, it in parameters.items() if it.requires_grad and torch.equal(it, first[key])]
    trial.require(not idle, f"has parameters that no loss trains: {', '.join(idle)}.")
    trial.require(has_effect or parameters, "changes nothing of what is learned.")
    with start(setup) as learner:
        learner.advance(0, STEPS)
        with checkpoint_of(trial, learner) as load:
            learner.advance(STEPS, STEPS)
            with start(setup) as restored:
                load(restored)
                restored.advance(STEPS, STEPS)
                is_exact = are_equal(restored.algorithm.state_dict(), learner.algorithm.state_dict())
    trial.require(
        is_exact,
        "goes on differently after a resume, so it has state that it does not save. Keep that in "
        "buffers or in `get_extra_state`, and draw random numbers from the global generators.",
    )
