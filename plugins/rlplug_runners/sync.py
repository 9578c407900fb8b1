from collections.abc import Callable
from math import ceil

from rlplug import Learner, Report, Runner, Team


class SyncRunner(Runner):
    """Every rank takes the same number of steps and makes the same updates."""

    def start(self, make_learner: Callable[[Team], Learner], rank: Team) -> None:
        self.rank = rank
        self.learner = make_learner(rank)

    def advance(self, now: int, until: int) -> tuple[int, Report]:
        taken = self.learner.advance(now, ceil((until - now) / self.rank.size))
        report = self.learner.report()
        if self.rank.index:
            report.updates = 0  # the ranks make each update together
        return now + taken * self.rank.size, report
