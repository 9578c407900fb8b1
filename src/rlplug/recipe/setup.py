"""Everything that an algorithm is built from."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rlplug.contracts.environment import EnvironmentSource, VectorEnv, make_bound
from rlplug.contracts.experience import Experience
from rlplug.contracts.learner import Learner, Team
from rlplug.contracts.spaces import Spaces
from rlplug.recipe.devices import prepare_cuda
from rlplug.recipe.model import Recipe
from rlplug.system.errors import UserError
from rlplug.system.launchers import reserved_cores
from rlplug.system.machine import keep_freed_memory, usable_cores
from rlplug.system.randomness import seed_globally


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    spaces: Spaces
    environment: EnvironmentSource | None = None
    team: Team = field(default_factory=Team)

    @property
    def settings(self) -> Any:
        """The `[algorithm]` table."""
        return self.recipe.algorithm.settings

    @property
    def segment_size(self) -> int:
        """For a gradient algorithm: the steps in one learner's segment, over all its environments."""
        return int(self.recipe.env.settings.num_envs * self.settings.segment_steps)

    @property
    def memory_size(self) -> int:
        """The size of the largest memory in its networks, or 0."""
        networks = filter(None, (self.recipe.network, self.recipe.critic))
        return max((memory.settings.size for it in networks for memory in it.inner), default=0)

    @property
    def acting_spaces(self) -> Spaces:
        """What a trained agent needs of the environment's own spaces."""
        network, spaces = self.recipe.network, self.spaces
        if self.recipe.collector is None or spaces.before_transforms or spaces.groups or network is None:
            return spaces.raw
        return spaces.for_acting(network.settings.reads)

    @property
    def cores(self) -> int:
        """One learner's share of this machine."""
        recipe = self.recipe
        shared = max(1, usable_cores() // recipe.learners_per_node)
        return recipe.remote_cores or reserved_cores(recipe.ranks) or shared

    def seed(self, purpose: str) -> int:
        """A seed below 2**30 that differs between purposes and between the learners of a team."""
        entropy = [self.recipe.run.seed, self.team.index, *purpose.encode()]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 2)

    def make_env(self, groups: int = 1) -> VectorEnv:
        """This learner's training environments, or one of several equal groups of them."""
        assert self.environment is not None, "an agent is built without an environment"
        count = self.recipe.env.settings.num_envs // groups
        make = partial(self.environment.make, count, cores=self.cores, training=True)
        env = make_bound(make, self.spaces.raw, is_first_copy=False)
        if env.has_reset_steps and self.recipe.collector is None:
            env.close()
            raise UserError(
                "should be 1, since this algorithm would learn from the steps that restart an episode",
                "env.num_envs",
            )
        return env

    def experience(self) -> Experience:
        """What `[data]` names."""
        data = self.recipe.data
        assert data is not None
        if self.spaces.before_transforms or self.memory_size or self.spaces.groups:
            raise UserError("cannot go with transforms, a memory or several agents", "data.path")
        return data.load()(data.settings).read(self.spaces)

    def make_learner(self, team: Team) -> Learner:
        """Builds one learner, and gives this process its threads and its random state."""
        setup = replace(self, team=team)
        torch.set_num_threads(self.recipe.run.threads or 1)
        keep_freed_memory()
        if team.device.startswith("cuda"):
            prepare_cuda(team.device, self.recipe.trainer.benchmark)
        seed_globally(self.seed("weights"))
        learner: Learner = self.recipe.implementation().make_learner(setup)
        seed_globally(setup.seed("learning"))
        return learner
