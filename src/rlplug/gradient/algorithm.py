"""What a gradient algorithm provides: how to act, what to minimise, and when."""

from collections.abc import Callable
from math import prod
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug.contracts.agent import Agent
from rlplug.contracts.buffer import ChecksResources, samples_sequences
from rlplug.contracts.learner import Algorithm, Learner
from rlplug.gradient.addons import make_addons
from rlplug.gradient.agent import PolicyAgent
from rlplug.gradient.learner import GradientLearner
from rlplug.gradient.normalizer import RewardScale
from rlplug.gradient.objective import Objective
from rlplug.gradient.recording.eligibility import says_so
from rlplug.gradient.recording.function import Options
from rlplug.gradient.torch_optimizer import make_torch_optimizer
from rlplug.gradient.transforms.agent import TransformedAgent
from rlplug.kit.modes import keep_targets_in_evaluation_mode
from rlplug.kit.returns import advantages
from rlplug.recipe.setup import Setup
from rlplug.system.errors import UserError
from rlplug.system.machine import usable_memory


class GradientAlgorithm(nn.Module, Algorithm):
    """A subclass's constructor sets `policy` and `loss`. Its settings derive from `GradientSettings`."""

    traceable: ClassVar[bool] = False
    """True lets the methods and functions that this very class gives to modules and objectives be recorded.
    Each module's own class answers for that module."""
    changes_only_tensors: ClassVar[bool] = False
    """True, in this very class, promises that `learn` changes modules only by writing to their tensors, and
    leaves the batch's keys alone. It spares the learner a look at them before each update."""

    replays: ClassVar[Literal["transitions", "sequences"] | None] = None
    """What it needs from its buffer. With None, any buffer is accepted."""

    policy: Any
    """A TensorDict module that writes "action" and, for `Agent.value`, "state_value". It explores when
    TorchRL's exploration type is RANDOM, and obeys "action_mask" if that key is there."""
    loss: Any
    """A TorchRL `LossModule`. Its scalar results are logged."""
    keys: tuple[str, ...] = ()
    """Outputs of the policy to store in each batch."""
    next_keys: tuple[str, ...] = ()
    """Outputs of the policy to store for each observation and, under "next", for the one after it."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.settings = settings = setup.settings
        self.reward_scale: RewardScale | None = None
        """Under `normalize_rewards`. The update applies it to each batch's ("next", "reward")."""
        if settings.normalize_rewards:
            self.reward_scale = RewardScale(settings.gamma, setup.recipe.env.settings.num_envs)

    def objectives(self) -> list[Objective]:
        """The optimisers. By default one moves every parameter to lower the sum of all losses."""
        return [Objective(self.setup, self.parameters())]

    def learn(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        """Learns from a new segment [environments, time]. By default it is one update."""
        learner.update(batch)

    def segment_advantages(self, batch: TensorDictBase, gae_lambda: float) -> Tensor:
        """For use outside the loss, where `reward_scale` has not been applied."""
        after = batch["next"].copy()
        if self.reward_scale is not None:
            after["reward"] = self.reward_scale(after["reward"])
        return advantages(batch["state_value"], after, self.settings.gamma, gae_lambda)

    def inspect(self, batch: TensorDictBase, learner: GradientLearner) -> None:
        """Logs what would cost too much for every segment. It sees about one in 1,000 steps."""
        learner.log("reward_size", float(batch["next", "reward"].abs().max()))
        if "observation" in self.setup.spaces.observations:
            learner.log("observation_size", float(batch["observation"].abs().max()))
        if self.setup.spaces.action_kind == "continuous" and self.setup.spaces.has_bounded_actions:
            learner.log("actions_at_bounds", float((batch["action"].abs() >= 0.99).float().mean()))

    def recording_options(self, mode: str, say: Callable[[str], None]) -> Options:
        own = (vars(it) for it in type(self).__mro__ if it is not GradientAlgorithm)
        is_forbidden = next((it["traceable"] for it in own if "traceable" in it), None) is False
        compilers = None if is_forbidden else self.setup.recipe.compilers(mode)
        # The promise can hold only for a network that the algorithm's author knows.
        recipe = self.setup.recipe
        tables = [it for it in (recipe.algorithm, recipe.network, recipe.critic) if it]
        packages = {it.entry.package for table in tables for it in (table, *table.inner)}
        packages |= {name for table in tables[1:] for name in table.settings.named_code()}
        is_quiet = says_so(type(self), "changes_only_tensors") and len(packages) == 1
        is_quiet &= self.settings.has_built_in_optimizer or not self.settings.named_code()
        return Options(compilers, self, not is_quiet, say)

    @classmethod
    def _build(cls, setup: Setup) -> Self:
        # Built in place: moving a TorchRL loss can part its functional parameters from their module's.
        with torch.device(setup.team.device):
            algorithm = cls(setup)
        if algorithm.reward_scale is not None:  # saved with the agent, whose values it scales back
            algorithm.policy.add_module("reward_scale", algorithm.reward_scale)
        return algorithm

    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        algorithm = cls._build(setup)
        keep_targets_in_evaluation_mode(algorithm)
        return cls.learner_class()(algorithm)

    @classmethod
    def learner_class(cls) -> type[GradientLearner]:
        return GradientLearner

    @classmethod
    def make_agent(cls, setup: Setup) -> Agent:
        algorithm = cls._build(setup)
        # A bad schedule or optimiser is refused now, and not after the run has begun.
        for objective in algorithm.objectives():
            if setup.environment is not None and not objective.settings.has_built_in_optimizer:
                make_torch_optimizer(objective)
        if setup.environment is not None:
            make_addons(setup)
        # An agent takes too few steps to repay compiling.
        mode = "off" if setup.recipe.run.compile == "off" else "trace"
        options = algorithm.recording_options(mode, say=lambda line: None)  # the learner has said it
        agent = PolicyAgent(algorithm.policy, setup, options)
        transforms = setup.recipe.env.settings.transforms
        return TransformedAgent(agent, transforms) if transforms else agent

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        recipe = setup.recipe
        steps = setup.segment_size * recipe.learners_per_node
        # Each observation before and after its step, and about as much again for the rest.
        each = 64 + 3 * sum(
            prod(it.shape) * np.dtype(it.dtype).itemsize for it in setup.spaces.fields.values()
        )
        if steps * each > usable_memory():
            raise UserError(
                f"segments of {steps:,} steps in all need {steps * each / 1e9:,.0f} GB, more than this "
                "machine has. Lower it, or env.num_envs.",
                "algorithm.segment_steps",
            )
        if (buffer := recipe.buffer) is None:
            return steps * each
        kind = buffer.load()
        if cls.replays and samples_sequences(kind) not in (None, cls.replays == "sequences"):
            advice = ' Use "sequence".' * (cls.replays == "sequences")
            raise UserError(
                f"{recipe.algorithm.name} replays {cls.replays}, which {buffer.name} cannot give.{advice}",
                "buffer.name",
            )
        needed = kind.check_resources(buffer.settings, setup) if isinstance(kind, ChecksResources) else 0
        return steps * each + (needed or 0)

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        recipe = setup.recipe
        return (recipe.run.steps or 0) // (recipe.learners * setup.segment_size)
