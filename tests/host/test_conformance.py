"""The kit passes every bundled plugin, and names each seeded bug."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch

import rlplug
import tiny_envs
from rlplug import testing
from rlplug.plugins.registry import installed
from rlplug.testing import NonConforming, check_buffer, check_collector
from rlplug_actor_critic.algorithm import ActorCritic
from rlplug_buffers import UniformSettings
from rlplug_buffers.uniform import UniformBuffer
from rlplug_collectors.vector import VectorCollector
from rlplug_networks.networks import Mlp

BUNDLED = [entry.plugin for entry in installed().entries if f"check_{entry.plugin.kind}" in testing.__all__]
# Ray is started only once, and the others need data, a module or goals. Each has its own tests.
NEED_MORE = ("ray", "module", "hindsight", "bc", "iql", "td3-bc", "fitted-q", "absent")
# These differ from another only in their runner, which the kit does not use for an algorithm.
TWINS = {"a3c": "a2c", "gorila": "dqn"}


@pytest.mark.parametrize("plugin", BUNDLED, ids=lambda plugin: plugin.name)
@pytest.mark.slow
def test_every_bundled_plugin_conforms(plugin):
    if plugin.name in TWINS:
        twin = installed().find("algorithm", TWINS[plugin.name]).plugin
        assert replace(plugin, name=twin.name, summary=twin.summary, defaults=twin.defaults) == twin
    elif plugin.name not in NEED_MORE:
        getattr(testing, f"check_{plugin.kind}")(plugin.name)


def variant(kind, name, implementation, **changes):
    return replace(
        installed().find(kind, name).plugin, name="buggy", implementation=implementation, **changes
    )


def check(algorithm):
    plugin = variant("algorithm", "a2c", algorithm, actions=("discrete",))
    testing.check_algorithm(plugin, {"run.steps": 10_000})


def spoiling(spoil):
    class Spoiled(ActorCritic):
        def learn(self, batch, learner):
            spoil(batch, batch["next"], self)
            learner.update(batch)

    return Spoiled


def from_the_next_episode(batch, after, algorithm):
    after["state_value"][:, :-1] = batch["state_value"][:, 1:]


def past_the_end(batch, after, algorithm):
    after["state_value"][:] = algorithm.policy(after.copy())["state_value"].detach()
    after["terminated"].zero_()


@pytest.mark.parametrize(
    ("spoil", "diagnosis"),
    [
        (past_the_end, "bootstraps past termination"),
        (lambda batch, after, _: after["terminated"].zero_(), "bootstraps past termination"),
        (lambda batch, after, _: after["terminated"].copy_(after["done"]), "time limit as a termination"),
        (from_the_next_episode, "bootstraps a time limit from another observation"),
        (lambda batch, after, _: (after["terminated"].fill_(1), after["done"].fill_(1)), "delayed reward"),
        (lambda batch, after, _: after["reward"].mul_(2), r"multiplied by about (1\.9|2\.[01])"),
        (lambda batch, after, _: after["reward"].clamp_(-1, 1), "clipped rewards"),
        (lambda batch, after, _: batch["action"].copy_(1 - batch["action"]), "prefers the worse action"),
    ],
)
def test_a_wrong_target_is_diagnosed(spoil, diagnosis):
    with pytest.raises(testing.NonConforming, match=diagnosis):
        check(spoiling(spoil))


class Undiscounted(ActorCritic):
    def __init__(self, setup):
        super().__init__(setup)
        self.loss.settings = self.settings.model_copy(update={"gamma": 1})


class Idle(ActorCritic):
    def learn(self, batch, learner):
        pass


class Unsaved(ActorCritic):
    segments = 0

    def learn(self, batch, learner):
        self.segments += 1
        for _ in range(1 + (self.segments == 1)):
            learner.update(batch)


@pytest.mark.parametrize(
    ("algorithm", "diagnosis"),
    [
        (Undiscounted, "does not discount"),
        (Idle, "never changes its agent"),
        (Unsaved, "differently after a resume"),
    ],
)
def test_a_wrong_algorithm_is_diagnosed(algorithm, diagnosis):
    with pytest.raises(testing.NonConforming, match=diagnosis):
        check(algorithm)


class NextInLine(UniformBuffer):
    def extend(self, data):
        data = data.clone()
        data["next", "observation"][:, :-1] = data["observation"][:, 1:]
        return super().extend(data)


class AlwaysFullWindows(UniformBuffer):
    def sample(self, batch_size):
        return super().sample(batch_size).clone().set("steps_to_next_obs", torch.ones(batch_size, 1))


class Amnesic(UniformBuffer):
    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("buffer", "diagnosis"),
    [
        (NextInLine, "loses an episode's last observation"),
        (AlwaysFullWindows, "counts 1 steps to the next observation"),
        (Amnesic, "once its state has been saved and loaded"),
    ],
)
def test_a_wrong_buffer_is_diagnosed(buffer, diagnosis):
    with pytest.raises(testing.NonConforming, match=diagnosis):
        testing.check_buffer(variant("buffer", "uniform", buffer))


class Unseeded(tiny_envs.Recall):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng()
        return super().reset()


def test_a_wrong_environment_is_diagnosed(monkeypatch):
    with pytest.raises(testing.NonConforming, match="Unseeded does not follow its seed"):
        testing.check_environment("gymnasium", env=Unseeded)
    monkeypatch.setattr("rlplug_gymnasium.environment.GymnasiumEnv._counted", lambda self, step, *_: step)
    with pytest.raises(testing.NonConforming, match="does not count its episodes"):
        testing.check_environment("gymnasium", env=lambda: gymnasium.make("CartPole-v1"))


class Mixing(Mlp):
    def forward(self, observations):
        features = super().forward(observations)
        return features - features.mean(0)


def test_a_wrong_network_is_diagnosed():
    with pytest.raises(testing.NonConforming, match="depend on the rest of the batch"):
        testing.check_network(variant("network", "mlp", Mixing))


def test_a_plugin_for_another_api_version_is_explained(shell):
    shell.install("rlplug-future", f"RLPLUG_API = {rlplug.API_VERSION + 1}")
    assert (
        "written for version 2 of the plugin API, and this rlplug has version 1. Upgrade rlplug."
        in shell("plugins").stdout
    )


def test_an_algorithm_that_no_tiny_task_fits_does_not_pass_untried():
    plugin = replace(installed().find("algorithm", "a2c").plugin, name="joint", actions=("multi-discrete",))
    with pytest.raises(testing.NonConforming, match="no actions that the tiny tasks have"):
        testing.check_algorithm(plugin)


class KeepsOutputs(VectorCollector):
    """It stores the actor's own tensor for each step, which the following step overwrites."""

    def collect(self):
        batch = super().collect().clone()
        return batch.set("value", self._groups[0]._outputs[1].repeat(2, 1)[:, None].expand_as(batch["value"]))


class WideWeights(UniformBuffer):
    def sample(self, batch_size):
        sample = super().sample(batch_size).clone()
        return sample.set("priority_weight", sample["priority_weight"][:, None])


def test_the_kit_finds_overwritten_outputs_and_weights_that_would_broadcast():
    with pytest.raises(NonConforming, match="before their next call overwrites it"):
        check_collector(rlplug.CollectorPlugin(name="keeps", summary="", implementation=KeepsOutputs))
    wide = rlplug.BufferPlugin(name="wide", summary="", implementation=WideWeights, settings=UniformSettings)
    with pytest.raises(NonConforming, match=r"'priority_weight' with the shape \[32, 1\], not \[32\]"):
        check_buffer(wide)
