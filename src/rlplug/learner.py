"""The contracts between algorithms and runners. Importing them needs no torch."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rlplug.errors import TrainingError, UserError

if TYPE_CHECKING:
    from torch import Tensor

    from rlplug.agent import Agent
    from rlplug.gradient.optimizers import OptimizerState
    from rlplug.setup import Setup


class Episode(NamedTuple):
    """A finished episode, scored with the environment's own rewards."""

    env_index: int
    score: float
    length: int
    info: Mapping[str, float] = {}
    """Numbers that the environment reported at its end."""


def info_means(episodes: list[Episode]) -> dict[str, float]:
    """The mean of each `info` value, over the episodes that have it."""
    keys = dict.fromkeys(key for episode in episodes for key in episode.info)
    return {f"info_{key}": fmean(it.info[key] for it in episodes if key in it.info) for key in keys}


@dataclass
class Report:
    """What a learner has done since its last report."""

    updates: int = 0
    episodes: list[Episode] = field(default_factory=list)
    metrics: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The sum and the count of each metric's values."""
    finished: bool = False
    """True if there is nothing left to learn, which ends the run."""
    counts: Counter[str] = field(default_factory=Counter)
    """Metrics that are added up, and not averaged."""

    def log(self, name: str, total: float, count: int = 1) -> None:
        """`total` may be a tensor or an array of one number."""
        if type(total) is not float:
            total = _one_number(name, total)
        old_total, old_count = self.metrics.get(name, (0.0, 0))
        self.metrics[name] = (old_total + total, old_count + count)

    @classmethod
    def combine(cls, reports: Iterable[Report]) -> Report:
        combined = cls()
        for report in reports:
            combined.updates += report.updates
            combined.episodes += report.episodes
            combined.counts.update(report.counts)
            combined.finished |= report.finished
            for name, (total, count) in report.metrics.items():
                combined.log(name, total, count)
        return combined


def _one_number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TrainingError(f"The metric {name!r} should be one number, not {reprlib.repr(value)}.") from None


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

    def share(self, shared: list[Tensor] | None) -> list[Tensor]:
        """Starts learning in shared memory: the given tensors or, with None, new ones. Returns them."""
        raise UserError("this algorithm cannot share what it learns between workers", "runner.name")

    def attach(self, push: Callable[[int, Tensor, float, float], None]) -> Served:
        """From now on each step is `push(objective, gradient, lr, loss)`, which gives it new weights."""
        raise UserError("this algorithm has no gradients to send to a parameter server", "runner.name")

    def restart_episodes(self) -> None:
        """Gives up the episodes under way, and starts new ones. No transition may span the gap."""
        raise UserError("this algorithm cannot lend its environment for evaluation", "env.single_instance")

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


class Runner(ABC):
    """Decides how many learners there are, where they live and how they cooperate.

    It is built before torch is imported, so that its processes can start up alongside the main one.
    """

    asynchronous: ClassVar[bool] = False
    """An asynchronous runner works under a Trainer with one rank, on the CPU."""
    chunk_seconds: ClassVar[float] = 0.25
    """How long one `advance` should take: enough to hide Lightning's overhead, and little for a signal."""
    learner: Learner
    """The learner of this process, once started. Checkpoints and evaluation read it."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @classmethod
    def learners_per_rank(cls, settings: Any) -> int:
        return 1

    @classmethod
    def remote_cores(cls, settings: Any) -> int | None:
        """The cores of each learner, if they live on other machines."""
        return None

    @abstractmethod
    def start(self, make_learner: Callable[[Team], Learner], rank: Team) -> None:
        """Builds the learners of this Lightning rank. `make_learner` can be pickled with cloudpickle."""

    @abstractmethod
    def advance(self, now: int, until: int) -> tuple[int, Report]:
        """Takes the run's step count from `now` to at least `until`; returns it, with this rank's report."""

    def visit(self, function: Callable[[Learner, int], Any]) -> list[Any]:
        """Between chunks: calls `function(learner, its index on this rank)` in each learner's own process."""
        return [function(self.learner, 0)]

    def close(self) -> None:
        """Always called, also if `start` never was or has failed."""
        if hasattr(self, "learner"):
            self.learner.close()
