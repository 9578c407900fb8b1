"""Board games, and the methods that search: rollouts, UCT, KR-UCT and AlphaGo Zero."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from rlplug import AlgorithmPlugin, CommandPlugin, EnvironmentPlugin, hookimpl
from rlplug_search import settings
from rlplug_search.settings import GameSettings

__all__ = ["GameSettings", "game_plugin"]

RLPLUG_API = 1

PLANS: dict[str, Any] = {
    "runner": {"name": "sync"},
    "trainer": {"accelerator": "cpu"},
    "evaluation": {"period": 0},
}
SELF_PLAY_METRICS = (
    *("lr", "grad_norm", "loss_value", "loss_policy", "loss_weights", "entropy", "gate_score", "promotions"),
    *("games", "game_length", "first_player_result", "draws", "resigned", "false_resignations"),
    *("resign_threshold", "evaluations", "evaluation_batch", "network_time_share"),
)


def game_plugin(name: str, summary: str, implementation: Any, **more: Any) -> EnvironmentPlugin:
    """The record of a `Game` whose `env.id` is its name."""
    defaults: dict[str, Any] = {
        "settings": GameSettings,
        "suits": partial(_is_named, name),
        "trial": {"env.id": name},
        "defaults": {"evaluation": {"episodes": 40, "env": {"num_envs": 64}}},
    }
    return EnvironmentPlugin(name=name, summary=summary, implementation=implementation, **defaults | more)


def _is_named(name: str, env_id: str) -> int:
    return 10 * (re.sub(r"[-_ ]", "", env_id.lower()) == re.sub(r"[-_ ]", "", name.lower()))


def _is_open_spiel(env_id: str) -> int:
    return 10 * bool(re.match(r"open_?spiel/", env_id, re.IGNORECASE))


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    boards = f"{__name__}.games.boards"
    yield game_plugin("tic-tac-toe", "Three in a row", f"{boards}:TicTacToe")
    yield game_plugin("connect-four", "Four in a row, in 7 columns of 6", f"{boards}:ConnectFour")
    yield game_plugin("othello", "Othello, on 8 x 8 squares", f"{boards}:Othello")
    yield game_plugin(
        "go", "Go with area scoring, up to 19 x 19", f"{boards}:Go", settings=settings.GoSettings
    )
    yield game_plugin(
        "openspiel",
        'OpenSpiel\'s two-player games of perfect information, such as "openspiel/hex(board_size=5)"',
        f"{__name__}.games.open_spiel:OpenSpielGame",
        suits=_is_open_spiel,
        trial={"env.id": "openspiel/pig(winscore=20)"},
        libraries=("open-spiel",),
    )
    yield EnvironmentPlugin(
        name="putting",
        summary="A golf green with ponds, for continuous actions under execution noise",
        settings=settings.PuttingSettings,
        implementation=f"{__name__}.putting:Putting",
        suits=partial(_is_named, "putting"),
        trial={"env.id": "putting"},
    )


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    record = partial(
        AlgorithmPlugin, defaults=PLANS, libraries=("numba",), metrics=("actions", "known_pairs")
    )
    any_actions: Any = ("discrete", "multi-discrete", "continuous")
    game: dict[str, Any] = {"env.id": "tic-tac-toe", "run.target_return": 0.6, "evaluation.period": 1}
    yield record(
        name="rollout",
        summary="Improves a base policy by simulating each action",
        settings=settings.RolloutSettings,
        implementation=f"{__name__}.planners:Rollout",
        actions=any_actions,
        trial=game | {"run.steps": 50},
    )
    yield record(
        name="uct",
        summary="Monte Carlo tree search with upper confidence bounds",
        settings=settings.UctSettings,
        implementation=f"{__name__}.planners:Uct",
        actions=any_actions,
        trial=game,
    )
    yield record(
        name="kr-uct",
        summary="Kernel-regression UCT, for continuous actions under execution noise",
        settings=settings.KrUctSettings,
        implementation=f"{__name__}.kernel_regression:KrUct",
        actions=("continuous",),
        trial={"env.id": "putting", "run.target_return": 0.5, "evaluation.period": 1, "run.steps": 400},
    )
    yield record(
        name="alphazero",
        summary="AlphaGo Zero: a network that learns from its own tree search, in self-play",
        settings=settings.AlphaZeroSettings,
        implementation=f"{__name__}.alphazero.algorithm:AlphaZero",
        actions=("discrete",),
        metrics=SELF_PLAY_METRICS,
        defaults={
            "runner": {"name": "sync"},
            "network": {"name": "resnet", "batch_norm": True},
            "env": {"num_envs": 64},
        },
        trial=game | {"algorithm.simulations": 8, "algorithm.batch_size": 64, "network.blocks": 1},
    )


@hookimpl
def rlplug_commands() -> Iterator[CommandPlugin]:
    yield CommandPlugin(
        name="play", summary="Play a game against an agent.", implementation=f"{__name__}.terminal:play"
    )
    yield CommandPlugin(
        name="gtp",
        summary="Serve a Go agent over the Go Text Protocol.",
        implementation=f"{__name__}.gtp:gtp",
    )
