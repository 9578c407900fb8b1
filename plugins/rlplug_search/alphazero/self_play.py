"""Self-play, as a TorchRL collector."""

import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector

from rlplug import Array, Report
from rlplug_search.agent import Thought
from rlplug_search.alphazero.resigning import Resignation
from rlplug_search.alphazero.search import Search
from rlplug_search.games.game import Game, Position
from rlplug_search.settings import AlphaZeroSettings


@dataclass
class Record:
    """A game, with what each of its searches found."""

    positions: list[Position]
    may_resign: bool
    policies: list[Array] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


class SelfPlay(BaseCollector):
    """Each batch holds the positions of the games that ended during `frames_per_batch` more moves.

    A game moves as soon as its own search is done, so no tree waits for another.
    """

    total_frames = -1

    def __init__(self, game: Game, settings: AlphaZeroSettings, games: int) -> None:
        super().__init__()
        self.game, self.settings = game, settings
        self.frames_per_batch = self.requested_frames_per_batch = games * settings.segment_steps
        self.search, self.resignation = Search(game, settings, games, True), Resignation(settings)
        self.report = Report()
        self._records = [self._new_game(tree) for tree in range(games)]
        self._finished: list[Record] = []
        self._moves = 0

    def fill(self, is_stopping: Callable[[], bool] = bool) -> bool:
        """Plays until a batch is due, and says if it is. After a stop, it goes on where it was."""
        search = self.search
        while self._moves < self.frames_per_batch and not is_stopping():
            search.run_batch()
            for tree in np.flatnonzero(search.budgets == 0).tolist():
                self._move(tree)
        return self._moves >= self.frames_per_batch

    def collect(self) -> TensorDictBase:
        self.fill()
        self._moves -= self.frames_per_batch
        records, self._finished = self._finished, []
        positions = [position for record in records for position in record.positions[: len(record.values)]]
        if not positions:
            return TensorDict(batch_size=[0])
        planes = np.array([position.observation.ravel() for position in positions])
        columns = {
            "planes": planes if planes.itemsize == 1 else planes.astype(np.float32),
            "legal": self.game.masks(positions),
            "policy": np.array([policy for record in records for policy in record.policies]),
            "value": np.concatenate([self._targets(record) for record in records], dtype=np.float32),
        }
        return TensorDict({key: torch.from_numpy(array) for key, array in columns.items()}, [len(planes)])

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.collect()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """It draws from the global generators."""
        return seed

    def shutdown(self, *args: Any, **kwargs: Any) -> None: ...

    def state_dict(self) -> OrderedDict[str, Any]:
        def plain(record: Record) -> tuple[Any, ...]:
            last, policies = record.positions[-1], torch.tensor(np.array(record.policies))
            return last.seed, last.history, last.result, record.may_resign, policies, record.values

        return OrderedDict(
            records=[plain(record) for record in self._records],
            finished=[plain(record) for record in self._finished],
            moves=self._moves,
            evidence=list(self.resignation.evidence),
            search=self.search.state_dict(),
        )

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> bool:
        """False if the searches under way begin anew."""

        def whole(
            seed: int, history: Any, result: Any, may_resign: bool, policies: Any, values: Any
        ) -> Record:
            positions = [self.game.new(seed)]
            for move in history:
                positions.append(positions[-1].play(move))
            if result is not None and positions[-1].result is None:
                positions.append(positions[-1].resign())
            return Record(positions, may_resign, list(policies.numpy()), list(values))

        self._records = [whole(*saved) for saved in state_dict["records"]]
        self._finished, self._moves = [whole(*saved) for saved in state_dict["finished"]], state_dict["moves"]
        self.resignation = Resignation(self.settings, state_dict["evidence"])
        for tree, record in enumerate(self._records):
            self.search.begin(tree, record.positions[-1])
        return self.search.load_state_dict(state_dict["search"])

    def _new_game(self, tree: int) -> Record:
        position = self.game.new()
        self.search.begin(tree, position)
        return Record([position], random.random() >= self.settings.played_out)

    def _move(self, tree: int) -> None:
        record, settings = self._records[tree], self.settings
        thought, position = Thought.from_edges(self.search.forest.root_edges(tree)), record.positions[-1]
        policy = np.zeros(self.game.move_count, np.float32)
        policy[thought.actions] = thought.probabilities
        record.policies.append(policy)
        record.values.append(thought.value)
        self._moves += 1
        edge = thought.best
        if len(position.history) < settings.sampled_moves:
            weights = (thought.probabilities / thought.probabilities.max()) ** (1 / settings.temperature)
            edge = random.choices(range(len(weights)), weights.tolist())[0]
        resigns = record.may_resign and thought.value < self.resignation.threshold
        record.positions.append(
            position := position.resign() if resigns else position.play(thought.actions[edge])
        )
        if position.result is None:
            return self.search.begin(tree, position, edge)
        self._finished.append(record)
        self._records[tree] = self._new_game(tree)
        self.report.counts["games"] += 1
        self.report.log("game_length", len(position.history))
        self.report.log("first_player_result", position.result)
        self.report.log("draws", position.result == 0)
        if settings.resign_below > -1:
            self.report.log("resigned", resigns)
            self._check_resignation(record, position.result)
        return None

    def _check_resignation(self, record: Record, result: float) -> None:
        for player in () if record.may_resign else (0, 1):
            own = [
                value
                for it, value in zip(record.positions, record.values, strict=False)
                if it.player == player
            ]
            lowest, was_saved = min(own, default=1.0), result * (1 - 2 * player) >= 0
            if lowest < self.resignation.threshold:
                self.report.log("false_resignations", was_saved)
            self.resignation.add(lowest, bool(was_saved))
        self.report.log("resign_threshold", max(self.resignation.threshold, -1))

    def _targets(self, record: Record) -> Array:
        """The result for the player to move, discounted, and mixed with the search's value."""
        count, share = len(record.values), self.settings.search_value_weight
        signs = np.array([1 - 2 * position.player for position in record.positions[:count]])
        results = signs * record.positions[-1].result * self.settings.gamma ** np.arange(count)[::-1]
        return (1 - share) * results + share * np.array(record.values)
