"""What a game provides, and a position in it."""

import random
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlplug import Agent, Array, Arrays, EnvironmentSource, Episode, Spaces, TrainingError, VectorEnv
from rlplug_search.games.scores import describe_match

if TYPE_CHECKING:
    from rlplug_search.worlds import World


class Game(EnvironmentSource):
    """The rules of a game for two players who see all of it. States are any objects, and never change."""

    move_count: int
    """Moves are numbered from 0 up to this."""
    max_moves = 1000
    """A game that is not over by then is a draw."""
    has_chance = False
    """True if `start` or `play` draws from `self.random`."""

    @abstractmethod
    def start(self) -> Any: ...

    @abstractmethod
    def player(self, state: Any) -> int:
        """0 or 1. A player may move several times in a row."""

    @abstractmethod
    def moves(self, state: Any) -> Sequence[int]:
        """The legal ones: at least one, until the game is over."""

    @abstractmethod
    def play(self, state: Any, move: int) -> Any:
        """A new state."""

    @abstractmethod
    def result(self, state: Any) -> float | None:
        """Player 0's, from -1 for a loss to 1 for a win. None while the game goes on."""

    @abstractmethod
    def observation(self, state: Any) -> Array:
        """[planes, height, width] or a vector, as the player to move sees it."""

    def symmetries(self, planes: Array, moves: Array) -> Iterable[tuple[Array, Array]]:
        """An observation, and a value for each move, under each other symmetry of the board."""
        return ()

    def show(self, state: Any) -> str:
        return str(state)

    def move_name(self, state: Any, move: int) -> str:
        """What a person types."""
        return str(move)

    @cached_property
    def random(self) -> random.Random:
        return random.Random(0)

    @cached_property
    def spaces(self) -> Spaces:
        shape = self.new().observation.shape
        return Spaces(Box(-np.inf, np.inf, shape, np.float32), Discrete(self.move_count), masked=True)

    def new(self, seed: int | None = None) -> "Position":
        """The first position. `seed` fixes every random event of the game."""
        seed = random.getrandbits(32) if seed is None and self.has_chance else seed or 0
        if self.has_chance:
            self.random.seed(seed)
        return Position(self, self.start(), (), seed)

    def replay(self, seed: int, history: Iterable[int]) -> "Position":
        position = self.new(seed)
        for move in history:
            position = position.play(move)
        return position

    def permutations(self, uses_symmetries: bool = True) -> tuple[Array, Array]:
        """For each symmetry, the identity first: where each feature and each move comes from."""
        shape = self.new().observation.shape
        identity = np.arange(np.prod(shape)).reshape(shape), np.arange(self.move_count)
        others = self.symmetries(*identity) if uses_symmetries else ()
        planes, moves = zip(identity, *others, strict=True)
        return np.array([np.ravel(it) for it in planes]), np.array([np.ravel(it) for it in moves])

    def outcome(self, state: Any) -> int:
        """Tells apart the states that chance can make of one move."""
        if not self.has_chance or self.result(state) is not None:
            return 0
        seen = np.asarray(self.observation(state)).tobytes() + np.asarray(self.moves(state)).tobytes()
        return 1 + 2 * zlib.crc32(seen) + self.player(state)

    def masks(self, positions: Sequence["Position"]) -> Array:
        """[positions, moves], with all allowed where the game is over."""
        masks = np.zeros((len(positions), self.move_count), bool)
        for mask, position in zip(masks, positions, strict=True):
            mask[position.moves or slice(None)] = True
        return masks

    def arrays(self, positions: Sequence["Position"]) -> Arrays:
        """What an agent that does not search is shown."""
        return self.spaces.encode([it.observation for it in positions]) | {
            "action_mask": self.masks(positions)
        }

    def world(self, base: Agent | None = None) -> "World":
        from rlplug_search.worlds import GameWorld

        return GameWorld(self, base)

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        from rlplug_search.games.environment import Matches
        from rlplug_search.games.opponents import make_opponent

        opponents = [make_opponent(name, self) for name in self.settings.opponents]
        return Matches(self, num_envs, opponents, self.settings.opening_moves)

    def make_filmed(self, on_frame: Callable[[Array, float], None]) -> VectorEnv:
        from rlplug_search.games.pictures import picture

        env: Any = self.make(1, cores=1, training=False)
        size = picture(str(self.new()), None).shape[1::-1]
        env.on_position = lambda position: on_frame(picture(str(position), size), 2)
        return env

    def describe_episodes(self, episodes: list[Episode]) -> dict[str, float]:
        return describe_match(episodes, self.settings.opponents)

    def faults(self) -> Iterator[str]:
        from rlplug_search.games.conformance import find_faults

        return find_faults(self)


class Position:
    """A state, and the moves that led to it."""

    def __init__(self, game: Game, state: Any, history: tuple[int, ...], seed: int) -> None:
        self.game, self.state, self.history, self.seed = game, state, history, seed
        result = game.result(state)
        self.result = float(result or 0) if result is not None or len(history) >= game.max_moves else None
        """Player 0's, or None while the game goes on."""
        self.player = checked_player(game, state) if self.result is None else -1

    @cached_property
    def moves(self) -> list[int]:
        return checked_moves(self.game, self.state) if self.result is None else []

    @property
    def observation(self) -> Array:
        return np.asarray(self.game.observation(self.state))

    def play(self, move: int) -> "Position":
        if move not in self.moves:
            raise ValueError(f"Move {move} is not among the legal moves, {self.moves}")
        if self.game.has_chance:
            self.game.random.seed(self.seed + (len(self.history) + 1 << 32))
        return Position(
            self.game, self.game.play(self.state, int(move)), (*self.history, int(move)), self.seed
        )

    def resign(self) -> "Position":
        ended = Position(self.game, self.state, self.history, self.seed)
        ended.result, ended.player = 2.0 * self.player - 1, -1
        return ended

    def __str__(self) -> str:
        return self.game.show(self.state)


def checked_player(game: Game, state: Any) -> int:
    if (player := game.player(state)) not in (0, 1):
        raise _broken(game, state, f"gives player {player!r}, and the players are 0 and 1")
    return int(player)


def checked_moves(game: Game, state: Any) -> list[int]:
    """Compiled code uses them as indices, unchecked."""
    if not (moves := list(map(int, game.moves(state)))):
        raise _broken(
            game, state, "has neither a result nor a legal move. A player who is stuck needs a move to pass"
        )
    if min(moves) < 0 or max(moves) >= game.move_count or len(set(moves)) < len(moves):
        raise _broken(game, state, f"lists {moves}, and moves are distinct numbers from 0 up to `move_count`")
    return moves


class BrokenRules(TrainingError):
    """A game does not keep to what `Game` asks of it."""

    def __init__(self, name: str, fault: str = "") -> None:
        super().__init__(f"{name} {fault}".strip())
        self.fault = fault


def _broken(game: Game, state: Any, fault: str) -> BrokenRules:
    return BrokenRules(game.settings.id, f"{fault}. The state is:\n{game.show(state)}")
