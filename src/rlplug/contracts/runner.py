"""What a runner plugin implements. Importing it needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from rlplug.contracts.learner import Learner, Team
from rlplug.contracts.model import Model
from rlplug.contracts.report import Report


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

    def model_for_callbacks(self) -> Model | None:
        """What Lightning's callbacks see. None if the learners are all in other processes."""
        return self.learner.model_for_callbacks() if isinstance(self.learner, Learner) else None

    def close(self) -> None:
        """Always called, also if `start` never was or has failed."""
        if hasattr(self, "learner"):
            self.learner.close()
