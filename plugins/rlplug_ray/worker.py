"""One actor-learner."""

import math
import sys
import time
import warnings
from collections import Counter
from typing import Any

import cloudpickle
import ray
import torch

from rlplug import Array, Learner, Report, Team


class OutlierGuard:
    """Compares each absolute loss with the running mean and deviation of about the last hundred."""

    def __init__(self, deviations: float) -> None:
        self.deviations, self.count, self.mean, self.variance = deviations, 0, 0.0, 0.0

    def rejects(self, loss: float) -> bool:
        gap = abs(loss) - self.mean
        is_outlier = self.count >= 20 and 0 < self.deviations * math.sqrt(self.variance) < gap
        # Outliers count too, so that a lasting rise is soon accepted.
        self.count += 1
        rate = 1 / min(self.count, 100)
        self.mean += rate * gap
        self.variance = (1 - rate) * (self.variance + rate * gap**2)
        return is_outlier


class Worker:
    def start(
        self, path: list[str], make_learner: bytes, team: Team, shards: list[Any], deviations: float
    ) -> None:
        warnings.simplefilter("ignore")
        sys.path += [folder for folder in path if folder not in sys.path]
        self.team, self.shards, self.counts = team, shards, Counter[str]()
        self.learner: Learner = cloudpickle.loads(make_learner)(team)
        self.held = self.learner.attach(self._push)
        self.guards = [OutlierGuard(deviations) for _ in self.held.optimizers]

    def upload(self) -> None:
        """Gives the servers this learner's weights and optimisers."""
        calls = []
        for index, shard in enumerate(self.shards):
            states = [
                [it.numpy(force=True) for it in self._slice(state, index)] for state in self.held.optimizers
            ]
            calls.append(shard.load.remote(states, self.held.settings, int(self.held.updates)))
        ray.get(calls)

    def download(self, whole: bool = False) -> None:
        replies = ray.get([shard.dump.remote(whole) for shard in self.shards])
        for index, (states, _) in enumerate(replies):
            for own, theirs in zip(self.held.optimizers, states, strict=True):
                for tensor, array in zip(self._slice(own, index), theirs, strict=False):
                    tensor.copy_(torch.tensor(array))
        self._note_versions([updates for _, updates in replies])

    def join(self, now: int, statistics: list[Array]) -> None:
        """Takes the place of a worker that was lost."""
        self.download()
        self._set_statistics(statistics)
        self.learner.load_agent_state(self.learner.agent_state())  # which also sets its target networks
        self.learner.adopt(self.learner.state_dict(), now)

    def advance(
        self, now: int, steps: int, pace: float, statistics: list[Array]
    ) -> tuple[int, float, Report, Any]:
        """The run takes `pace` steps for each of this worker's. It also returns its speed."""
        self._set_statistics(statistics)
        taken, began = 0, time.perf_counter()
        while taken < steps:
            taken += self.learner.advance(now + int(taken * pace), 1)
        report = self.learner.report()
        report.counts.update({"gradients_stale": 0, "gradients_outlier": 0, **self.counts})
        self.counts.clear()
        return taken, taken / (time.perf_counter() - began), report, self.statistics()

    def statistics(self) -> list[Array]:
        return [tensor.numpy(force=True) for tensor in self.held.statistics]

    def agent_state(self, statistics: list[Array]) -> dict[str, Any]:
        self.download()
        self._set_statistics(statistics)
        return {
            key: it.cpu() if torch.is_tensor(it) else it for key, it in self.learner.agent_state().items()
        }

    def visit(self, function: bytes, statistics: list[Array]) -> Any:
        self.download(whole=True)
        self._set_statistics(statistics)
        return cloudpickle.loads(function)(self.learner, self.team.index)

    def close(self) -> None:
        self.learner.close()

    def _push(self, objective: int, gradient: torch.Tensor, lr: float, loss: float) -> None:
        is_outlier = self.guards[objective].rejects(loss)
        parts = gradient.cpu().tensor_split(len(self.shards))
        calls = [
            shard.push.remote(objective, None if is_outlier else part.numpy(), lr, version)
            for shard, part, version in zip(self.shards, parts, self.versions, strict=True)
        ]
        weights, versions, stale = zip(*ray.get(calls), strict=True)
        for own, array in zip(
            self.held.optimizers[objective].weights.tensor_split(len(weights)), weights, strict=True
        ):
            own.copy_(torch.tensor(array))
        self._note_versions(list(versions))
        self.counts.update(gradients_stale=any(stale), gradients_outlier=is_outlier)

    def _note_versions(self, versions: list[int]) -> None:
        self.versions = versions
        self.held.updates.fill_(versions[0])

    def _set_statistics(self, statistics: list[Array]) -> None:
        for tensor, array in zip(self.held.statistics, statistics, strict=False):
            tensor.copy_(torch.tensor(array))

    def _slice(self, state: Any, index: int) -> list[torch.Tensor]:
        return [*(it.tensor_split(len(self.shards))[index] for it in state[:-1]), state.filled]
