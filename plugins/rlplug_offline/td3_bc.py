"""TD3+BC (Fujimoto and Gu, 2021)."""

from tensordict import TensorDict, TensorDictBase

from rlplug import GradientLearner, Setup
from rlplug_continuous.td3 import Td3, Td3Loss
from rlplug_offline.learner import OfflineAlgorithm


class Td3BcLoss(Td3Loss):
    traceable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.value_weight = setup.settings.value_weight

    def of_actor(self, batch: TensorDictBase) -> TensorDictBase:
        seen = self.actor_network(self.preprocessor(batch.exclude("next")))
        with self.qvalue_network_params.detach()[0].to_module(
            self.qvalue_network, preserve_module_state=False
        ):
            values = self.qvalue_network(seen.copy())["state_action_value"]
        gain = self.value_weight * values.mean() / (values.detach().abs().mean() + 1e-8)
        return TensorDict(loss_actor=(seen["action"] - batch["action"]).square().mean() - gain)


class Td3Bc(OfflineAlgorithm, Td3):
    traceable = changes_only_tensors = True
    loss_class, headline, replays = Td3BcLoss, "value", None  # type: ignore[assignment]

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        self.learn_from(batch, learner)
