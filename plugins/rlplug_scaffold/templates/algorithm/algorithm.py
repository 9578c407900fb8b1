from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import DQNLoss

from rlplug import GradientLearner, Schedule, Setup, Trunk
from rlplug.kit import EpsilonGreedy, Follower
from rlplug_buffers.replay import ReplayAlgorithm


class NewName(ReplayAlgorithm):
    """Says how to act and what to minimise. rlplug collects, stores, optimises, logs and saves."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trunk = Trunk(setup)
        head = nn.Linear(trunk.size, setup.spaces.action_counts[0])
        values = TensorDictModule(head, [trunk.name], ["action_value"])
        self.policy = TensorDictSequential(
            trunk, values, EpsilonGreedy(Schedule(1, 0.05, self.settings.exploration_steps))
        )
        self.loss = DQNLoss(self.policy, action_space="categorical", double_dqn=True, loss_function="l2")
        self.loss.set_keys(value="state_value")
        self.loss.make_value_estimator(gamma=self.settings.gamma)
        self.target = Follower(self.loss, "value_network")

    def learn_from(self, sample: TensorDictBase, learner: GradientLearner) -> Tensor | None:
        learner.update(sample)
        self.target.step(self.settings.target_rate)
        return None  # or each transition's error, for a prioritized buffer
