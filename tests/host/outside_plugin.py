"""A stranger's package: a gradient algorithm, a learner with no gradients, a network and a command."""

import warnings
from pathlib import Path

import numpy as np
import torch

import rlplug
from rlplug_actor_critic import ActorCriticSettings

with warnings.catch_warnings(record=True):  # importing TorchRL warns on older torch, before any run begins
    from rlplug_actor_critic.algorithm import ActorCritic


class Spy(ActorCritic):
    """A2C that leaves each learner's last batch, weights and thread count in the current folder."""

    def learn(self, batch, learner):
        learner.update(batch)
        learner.log(f"learner_{self.setup.team.index}", torch.get_num_threads())
        weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters()])
        torch.save({"weights": weights, "seen": batch["observation"]}, f"spy{self.setup.team.index}.pt")


class Squares(rlplug.Network):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.size = spaces.observations["observation"].shape[0]

    def forward(self, observations):
        return observations["observation"].square()


class BanditAgent(rlplug.Agent):
    means = torch.zeros(1)

    def act_batch(self, observations, first, deterministic):
        return np.full(len(first), int(self.means.argmax()))

    def value_batch(self, observations, first):
        return np.full(len(first), float(self.means.max()))

    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        self.means = state["means"]


class Bandit(rlplug.Learner, rlplug.Algorithm):
    """Tries each action once, and is then finished."""

    def __init__(self, setup):
        self.env, self.means = setup.make_env(), []
        self.env.restart(setup.seed("environments"))

    @classmethod
    def make_learner(cls, setup):
        return cls(setup)

    @classmethod
    def make_agent(cls, setup):
        return BanditAgent(setup.spaces, deterministic=True)

    def advance(self, now, steps):
        self.means.append(float(self.env.step_arrays(np.array([now])).reward[0]))
        return 1

    def report(self):
        finished = len(self.means) == self.env.spaces.action_counts[0]
        return rlplug.Report(updates=1, episodes=self.env.take_episodes(), finished=finished)

    def agent_state(self):
        return {"means": torch.tensor(self.means)}

    state_dict = agent_state

    def load_state_dict(self, state):
        self.means = state["means"].tolist()


def greet(name: str, times: int = 1):
    Path("greeting").write_text(name * times)


@rlplug.hookimpl
def rlplug_algorithms():
    common = {"summary": "From outside", "actions": ("discrete",)}
    sync = {"runner": {"name": "sync"}}
    yield rlplug.AlgorithmPlugin(name="bandit", implementation=Bandit, defaults=sync, **common)
    yield rlplug.AlgorithmPlugin(
        name="spy",
        implementation=Spy,
        settings=ActorCriticSettings,
        defaults=sync | {"network": {}},
        **common,
    )


@rlplug.hookimpl
def rlplug_networks():
    return [
        rlplug.NetworkPlugin(
            name="squares", summary="", implementation=Squares, settings=rlplug.NetworkSettings
        )
    ]


@rlplug.hookimpl
def rlplug_commands():
    return [rlplug.CommandPlugin(name="greet", summary="Says hello", implementation=f"{__name__}:greet")]
