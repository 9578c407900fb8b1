import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.objectives import LossModule

from rlplug import GradientAlgorithm, GradientLearner, Schedule, Setup, Trunk, UserError
from rlplug.kit import EpsilonGreedy


class Regression(LossModule):
    """Fits the value of each action taken to its "target"."""

    traceable = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        taken = self.network(batch.copy())["action_value"].gather(-1, batch["action"][:, None])
        return TensorDict(loss=(taken - batch["target"]).square().mean() / 2, value=taken.mean())


class Pqn(GradientAlgorithm):
    traceable = True
    next_keys = ("state_value",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunk, settings = Trunk(setup), self.settings
        if setup.memory_size:
            raise UserError("pqn shuffles single steps, which cannot train a memory", "network.memory")
        head = nn.Linear(trunk.size, setup.spaces.action_counts[0])
        network = TensorDictSequential(trunk, TensorDictModule(head, [trunk.name], ["action_value"]))
        epsilon = Schedule(1, settings.epsilon_end, settings.exploration_steps)
        self.policy = TensorDictSequential(network, EpsilonGreedy(epsilon))
        self.loss = Regression(network)

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        return int(super().planned_updates(setup) * setup.settings.epochs * setup.settings.minibatches)

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        settings = self.settings
        # With the largest Q as a state's value, its lambda-return is Peng's Q(lambda).
        targets = batch["state_value"] + self.segment_advantages(batch, settings.q_lambda)
        steps = batch.select(*self.setup.spaces.observations, "action").set("target", targets).reshape(-1)
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(steps)).chunk(settings.minibatches):
                learner.update(steps[rows])
