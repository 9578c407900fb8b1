"""The contracts between algorithms and runners. Importing them needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rlplug.contracts.model import Model
from rlplug.contracts.report import Report
from rlplug.system.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from rlplug.contracts.agent import Agent
    from rlplug.recipe.setup import Setup


@dataclass(frozen=True)
class Team:
    """A learner's place among the learners of one run."""

    index: int = 0
    size: int = 1
    device: str = "cpu"
    average: Callable[[Tensor], None] | None = None
    """Replaces a tensor with its mean over the team. Only learners that move in lockstep have it."""
    is_stopping: Callable[[], bool] = lambda: False
    """Call it at each slow step: it shows that the run has not hung, and says if a signal has come."""
    all_agree: Callable[[bool], bool] = bool
    """Whether all learners in lockstep passed true. One that has stopped short tells the others so."""
    devices: tuple[str, ...] = ("cpu",)
    """All the devices of this machine that the recipe names, for a runner that places its own workers."""


class Served(NamedTuple):
    """A learner's own tensors, which a runner with parameter servers reads and writes in place."""

    optimizers: list[OptimizerState]
    settings: list[Any]
    """For `optimizer_step`, for each of them."""
    statistics: list[Tensor]
    """Running averages, which the runner averages over the workers."""
    updates: Tensor
    """The servers' count."""


class Learner(ABC):
    """What a runner drives. It knows nothing of Lightning, processes, files or logging."""

    @abstractmethod
    def advance(self, now: int, steps: int) -> int:
        """Works for `steps` steps, rounded up to its own unit of work, and returns how many it took.

        `now` is the step count of the whole run, which schedules follow. It may stop short once
        `Team.is_stopping`.
        """

    @abstractmethod
    def report(self) -> Report: ...

    @abstractmethod
    def agent_state(self) -> dict[str, Any]:
        """What `Agent.load_state_dict` takes. It may change when the learner next advances."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What it needs to go on learning, as tensors and plain Python data."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> list[str] | None:
        """May return a sentence for the user about each thing that it could not restore."""

    def adopt(self, state: dict[str, Any], now: int) -> None:
        """Takes what another learner had learned by step `now`, but not its episodes or its experience."""
        self.load_state_dict(state)

    def load_agent_state(self, state: dict[str, Any]) -> None:
        """Starts from an agent that another run trained."""
        raise UserError("this algorithm cannot start from another run's agent", "run.init_from")

    def model_for_callbacks(self) -> Model | None:
        """Its parameters and optimisers, for Lightning's callbacks."""
        return None

    def share(self, shared: list[Tensor] | None) -> list[Tensor]:
        """Starts learning in shared memory: the given tensors or, with None, new ones. Returns them."""
        raise UserError("this algorithm cannot share what it learns between workers", "runner.name")

    def attach(self, push: Callable[[int, Tensor, float, float], None]) -> Served:
        """From now on each step is `push(objective, gradient, lr, loss)`, which gives it new weights."""
        raise UserError("this algorithm has no gradients to send to a parameter server", "runner.name")

    def restart_episodes(self) -> None:
        """Gives up the episodes under way, and starts new ones. No transition may span the gap."""
        raise UserError("this algorithm cannot lend its environment for evaluation", "env.single_instance")

    def change_environments(self, values: Mapping[str, Any]) -> None:
        """For a curriculum: calls `change` of each of its environments."""
        raise UserError("this algorithm cannot change its environments during a run", "curriculum.stages")

    def close(self) -> None:  # noqa: B027
        """Closes its environments."""


class Algorithm(ABC):
    """What an algorithm plugin implements."""

    headline: ClassVar[str] = "episode_return"
    """The metric that a run shows as it goes, and plots at its end."""
    improves_policy: ClassVar[bool] = True
    """False if it only evaluates a given one."""
    longest_log_period: ClassVar[int] = 10_000
    """Caps the default of `run.log_period`."""
    converges: ClassVar[bool] = False
    """True if its result is right only once a report has said `finished`."""
    plans: ClassVar[bool] = False
    """True if its agent needs `setup.environment`, for a model or for rules."""

    @classmethod
    @abstractmethod
    def make_learner(cls, setup: Setup) -> Learner: ...

    @classmethod
    @abstractmethod
    def make_agent(cls, setup: Setup) -> Agent:
        """An untrained agent. Unless it `plans`, `setup.environment` may be None. May raise `UserError`."""

    @classmethod
    def adapted(cls, setup: Setup, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """For `run.init_from`: another algorithm's agent, in the form of `own`, which is an untrained one."""
        return state

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        """Raises `UserError` if its learners could not fit on this machine. May give the bytes they need."""
        return None

    @classmethod
    def weight_uses(cls, setup: Setup) -> int:
        """How often one update applies each weight, which says whether threads or a GPU would pay."""
        return int(getattr(setup.settings, "batch_size", 1))

    @classmethod
    def planned_updates(cls, setup: Setup) -> int:
        """How many updates of a graph each learner would make in `run.steps`; 0 if it has no graph."""
        return 0


class OptimizerState(NamedTuple):
    """What an update changes. Asynchronous workers share all of it."""

    weights: Tensor
    mean: Tensor
    """The running average of the gradient."""
    square: Tensor
    """The running average of its square."""
    filled: Tensor
    """For Adam, the weight that gradients have so far in the two averages: 1 - decay ** updates."""
