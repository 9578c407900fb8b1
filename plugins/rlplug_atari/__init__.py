"""Atari 2600 games on ale-py's vector environment."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, model_validator

from rlplug import EnvironmentPlugin, EnvironmentSettings, Fraction, hookimpl

RLPLUG_API = 1

ID_PATTERN = re.compile(r"ALE/(?P<game>\w+)(-v5)?|(?P<old_game>\w+)NoFrameskip-v4", re.IGNORECASE)


class AtariSettings(EnvironmentSettings):
    id: str
    """Such as "ALE/Pong-v5" or "PongNoFrameskip-v4"."""
    frame_skip: Annotated[int, Field(ge=1, le=1000)] = 4
    """Emulator frames for each agent step."""
    max_pool: bool = True
    """Show the brighter of the last two frames at each pixel, against flicker."""
    frame_stack: Annotated[int, Field(ge=1, le=32)] = 4
    """Screens in one observation."""
    screen_size: Annotated[int, Field(ge=36, le=160)] = 84
    """Height and width of the grey screen."""
    noop_max: Annotated[int, Field(ge=0, le=10_000)] = 30
    """A game begins with a random number of idle frames below this."""
    sticky_actions: Fraction | None = None
    """Chance that a frame repeats the previous action. Default: as the id says, 0.25 for v5 and 0 for v4."""
    fire_on_reset: bool = False
    """Press FIRE when a game begins."""
    full_action_space: bool = False
    """All 18 actions, rather than those that the game uses."""
    max_frames: Annotated[int, Field(gt=0, lt=2**31)] = 108_000
    """Emulator frames after which a game is cut."""
    terminal_on_life_loss: bool = True
    """In training, a lost life ends the return. The game, and its score, go on."""
    clip_rewards: bool = True
    """In training, learn from rewards clipped to [-1, 1]. Reported scores are always raw."""

    def bytes_per_copy(self) -> int:
        return 500_000

    def preprocessing(self) -> list[str]:
        size = self.screen_size
        return [
            f"ale_py.AtariVectorEnv(game, num_envs, frameskip={self.frame_skip}, "
            f"maxpool={self.max_pool and self.frame_skip > 1}, grayscale=True, stack_num={self.frame_stack}, "
            f"img_height={size}, img_width={size}, full_action_space={self.full_action_space}, "
            f"use_fire_reset={self.fire_on_reset})"
        ]

    @model_validator(mode="before")
    @classmethod
    def _state_the_protocol(cls, table: Any) -> Any:
        is_old = str(table.get("id")).lower().endswith("-v4")
        return {"sticky_actions": 0.0 if is_old else 0.25} | table


def _is_atari(env_id: str) -> int:
    return 10 if env_id.lower().startswith("ale/") or ID_PATTERN.fullmatch(env_id) else 0


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield EnvironmentPlugin(
        name="atari",
        summary="Atari games, with the papers' preprocessing",
        settings=AtariSettings,
        implementation="rlplug_atari.environment:AtariSource",
        libraries=("ale-py",),
        suits=_is_atari,
        metrics=("eval_human_normalized_percent",),
        trial={"env.id": "ALE/Breakout-v5", "env.max_frames": 400},
        defaults={
            # A greedy agent can wait for ever in games that need FIRE after each life.
            "evaluation": {"period": 250_000, "deterministic": False},
            # For the algorithms that have these keys, whose own defaults suit small tasks.
            "algorithm": {
                "normalize_rewards": False,  # they are clipped
                "lr": 2.5e-4,
                "learning_starts": 20_000,
                "target_period": 8000,
                "exploration_steps": 250_000,
                "value_min": -10,
                "value_max": 10,
            },
        },
    )
