"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018) on TorchRL's `TD3Loss`."""

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import TD3Loss

from rlplug import GradientLearner, Objective, Preprocessor, Setup, Trunk
from rlplug_buffers.replay import ReplayAlgorithm
from rlplug_continuous import Td3Settings
from rlplug_continuous.parts import Policy, followers, make_critics, make_history, weigh


class Td3Loss(TD3Loss):
    """In two halves, since the actor learns less often than the critics."""

    traceable = True

    def __init__(self, setup: Setup) -> None:
        settings: Td3Settings = setup.settings
        history = make_history(setup)
        critics, trunk = make_critics(setup, history), Trunk(setup, preprocessed=True)
        head = nn.Sequential(nn.Linear(trunk.size, setup.spaces.action.shape[0]), nn.Tanh())
        super().__init__(
            TensorDictSequential(trunk, TensorDictModule(head, [trunk.name], ["action"])),
            critics,
            bounds=(-1.0, 1.0),
            policy_noise=settings.target_noise,
            noise_clip=settings.target_noise_clip,
            loss_function="l2",
            reduction="none",
            use_prioritized_weights=False,
            deactivate_vmap=True,
        )
        self.make_value_estimator(gamma=settings.gamma)
        self.preprocessor, self.history = Preprocessor(setup), history
        # The loss shows the critics only what the actor has read.
        self.actor_network.in_keys += [
            key for key in critics[0].in_keys if key not in ("action", *trunk.in_keys)
        ]

    def _seen(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self.preprocessor(batch.copy())
        return self.history(batch) if self.history else batch

    def of_critics(self, batch: TensorDictBase) -> TensorDictBase:
        losses, details = self.value_loss(self._seen(batch))
        errors = details["td_error"].amax(0).sqrt()
        return TensorDict(
            loss_critic=weigh(losses, batch), value=details["pred_value"].mean(), priority=errors
        )

    def of_actor(self, batch: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss_actor=self.actor_loss(self._seen(batch))[0].mean())


class Td3(ReplayAlgorithm):
    traceable = changes_only_tensors = True
    loss_class = Td3Loss

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.loss = self.loss_class(setup)
        self.policy = Policy(setup, self.loss, self.settings.exploration_noise)
        self._targets = followers(self.loss, "qvalue_network", "actor_network")
        self._updates = 0

    def objectives(self) -> list[Objective]:
        critics = [*self.loss.qvalue_network_params.parameters()]
        critics += self.loss.history.trunk.parameters() if self.loss.history else ()
        return [
            Objective(self.setup, critics, loss=self.loss.of_critics),
            Objective(self.setup, self.loss.actor_network.parameters(), loss=self.loss.of_actor),
        ]

    def learn_from(self, sample: TensorDictBase, learner: GradientLearner) -> Tensor | None:
        priorities = super().learn_from(sample, learner)
        self._updates += 1
        if self._updates % self.settings.policy_delay == 0:
            learner.update(sample, 1)
            for targets in self._targets:
                targets.step(self.settings.target_rate)
        return priorities

    def get_extra_state(self) -> int:
        return self._updates

    def set_extra_state(self, state: int) -> None:
        self._updates = state
