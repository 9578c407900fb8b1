"""A game as one agent sees it: the opponent is part of the environment."""

import json
import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rlplug import Array, Arrays, Step, UserError, VectorEnv
from rlplug_search.games.game import Game, Position
from rlplug_search.games.opponents import Opponent, RandomOpponent

TRIES = 100


class Matches(VectorEnv):
    """Games are numbered from the seed on. Each pair has one opening and opponent, and swaps sides."""

    def __init__(self, game: Game, num_envs: int, opponents: Sequence[Opponent], opening_moves: int) -> None:
        super().__init__(game.spaces, num_envs)
        self.game, self.opponents, self.opening_moves = game, opponents, opening_moves
        self.positions: list[Position] = [game.new(0)] * num_envs
        self.numbers, self._upcoming_number = [0] * num_envs, 0
        self._next_seed, self._offset = -1, 0
        self.on_position: Callable[[Position], None] = lambda position: None
        """Is shown the first game as it goes."""

    def reset_arrays(self, seed: int | None) -> Arrays:
        # The first number is even, unless these are an evaluation's next games, whose seed follows on.
        if seed is not None and seed != self._next_seed:
            self._offset = seed % 2
        if seed is not None:
            self._upcoming_number, self._next_seed = seed + self._offset, seed + self.num_envs
        self._begin(range(self.num_envs))
        return self.game.arrays(self.positions)

    def step_arrays(self, actions: Array) -> Step:
        self.on_position(self.positions[0])
        self.positions[:] = [it.play(move) for it, move in zip(self.positions, actions.tolist(), strict=True)]
        self.on_position(first := self.positions[0])
        self._reply(range(self.num_envs))
        if self.positions[0] is not first and self.positions[0].result is not None:
            self.on_position(self.positions[0])
        rewards, final, infos = np.zeros(self.num_envs), {}, {}
        for index, position in enumerate(self.positions):
            if position.result is not None:
                rewards[index] = position.result * (1 - 2 * self._side(index))
                final[index] = {key: array[0] for key, array in self.game.arrays([position]).items()}
                infos[index] = {"opponent": float(self._opponent(index))} if len(self.opponents) > 1 else {}
        self.tally(rewards, final, infos)
        self._begin(final)
        ended = np.isin(np.arange(self.num_envs), list(final))
        return Step(self.game.arrays(self.positions), rewards, ended, np.zeros_like(ended), final)

    def save_simulators(self) -> bytes:
        games = [(position.seed, position.history) for position in self.positions]
        return json.dumps([games, self.numbers, self._upcoming_number]).encode()

    def load_simulators(self, saved: bytes) -> bool:
        games, self.numbers, self._upcoming_number = json.loads(saved)
        self.positions[:] = [self.game.replay(*game) for game in games]
        return True

    def close(self, *, raise_if_closed: bool = True) -> None:
        for opponent in self.opponents:
            opponent.close()
        super().close()

    def _side(self, index: int) -> int:
        return self.numbers[index] % 2

    def _opponent(self, index: int) -> int:
        return self.numbers[index] // 2 % len(self.opponents)

    def _begin(self, indices: Iterable[int]) -> None:
        """Plays up to the agent's first move. A game that ends before it gets another opening."""
        waiting = list(indices)
        for index in waiting:
            self.numbers[index], self._upcoming_number = self._upcoming_number, self._upcoming_number + 1
        for attempt in range(TRIES):
            for index in waiting:
                rng = random.Random(self.numbers[index] // 2 * TRIES + attempt)
                position = self.game.new(rng.getrandbits(32))
                while len(position.history) < self.opening_moves and position.moves:
                    position = position.play(rng.choice(position.moves))
                self.positions[index] = position
            self._reply(waiting)
            if not (waiting := [index for index in waiting if self.positions[index].result is not None]):
                return
        raise UserError(f"{TRIES} games in a row ended before the agent's first move", "env.opening_moves")

    def _reply(self, indices: Iterable[int]) -> None:
        positions = self.positions
        while indices := [index for index in indices if positions[index].player == 1 - self._side(index)]:
            turns: dict[int, list[int]] = {}
            for index in indices:
                turns.setdefault(-1 if index in self.idle else self._opponent(index), []).append(index)
            for which, own in turns.items():
                opponent = RandomOpponent() if which < 0 else self.opponents[which]
                for index, move in zip(own, opponent.choose([positions[it] for it in own]), strict=True):
                    positions[index] = (
                        positions[index].resign() if move is None else positions[index].play(move)
                    )
