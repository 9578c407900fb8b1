"""OpenSpiel's games, on the same search."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from rlplug import Array, UserError, suggest
from rlplug_search.games.game import Game

try:
    import pyspiel
except ModuleNotFoundError:
    raise UserError("needs the openspiel extra. Run: pip install open-spiel", "env.id") from None


class OpenSpielGame(Game):
    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        name = re.sub(r"(?i)^open_?spiel/", "", settings.id).replace(" ", "")
        title, bracket, parameters = name.partition("(")
        title = title.lower().replace("-", "_")
        if title not in pyspiel.registered_names():
            raise UserError(f"OpenSpiel has no game {title!r}. {suggest(title, pyspiel.registered_names())}")
        try:
            self.game = game = pyspiel.load_game(title + bracket + parameters)
        except (pyspiel.SpielError, IndexError, ValueError) as error:
            raise UserError(f"OpenSpiel refuses it: {error}") from None
        kind, kinds = game.get_type(), pyspiel.GameType
        needs = {
            "two players": game.num_players() == 2,
            "turns": kind.dynamics == kinds.Dynamics.SEQUENTIAL,
            "perfect information": kind.information == kinds.Information.PERFECT_INFORMATION,
            "payoffs that sum to zero": kind.utility == kinds.Utility.ZERO_SUM,
            "an observation tensor": kind.provides_observation_tensor,
        }
        if missing := [need for need, is_met in needs.items() if not is_met]:
            raise UserError(f"the search needs a game with {' and '.join(missing)}, which {title} lacks")
        self.move_count, self.max_moves = game.num_distinct_actions(), game.max_game_length() + 1
        self.has_chance = kind.chance_mode != kinds.ChanceMode.DETERMINISTIC

    def start(self) -> Any:
        return self._after_chance(self.game.new_initial_state())

    def player(self, state: Any) -> int:
        return state.current_player()

    def moves(self, state: Any) -> list[int]:
        return state.legal_actions()

    def play(self, state: Any, move: int) -> Any:
        return self._after_chance(state.child(move))

    def result(self, state: Any) -> float | None:
        return state.player_return(0) / self.game.max_utility() if state.is_terminal() else None

    def observation(self, state: Any) -> Array:
        """With a last plane for the player, since many games show both players the same."""
        player = max(state.current_player(), 0)
        planes = np.array(state.observation_tensor(player), np.float32).reshape(self._shape)
        return np.concatenate([planes, np.full((1, *self._shape[1:]), player, np.float32)])

    def show(self, state: Any) -> str:
        return str(state).rstrip()

    def move_name(self, state: Any, move: int) -> str:
        return state.action_to_string(move)

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        shape = self.game.observation_tensor_shape()
        return (-1, *shape[-2:]) if len(shape) > 2 else (-1,)

    def _after_chance(self, state: Any) -> Any:
        while state.is_chance_node():
            state.apply_action(self.random.choices(*zip(*state.chance_outcomes(), strict=True))[0])
        return state
