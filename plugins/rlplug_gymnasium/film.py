"""Passes on what an environment draws."""

import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rlplug import Array, UserError


def draw_without_a_display() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


class Film(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An episode's first frame waits for its first step, since some episodes are begun and never played."""

    def __init__(self, env: Any, on_frame: Callable[[Array, float], None]) -> None:
        super().__init__(env)
        self._on_frame, self._is_new = on_frame, True

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._is_new = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if self._is_new:
            self._draw()
        result, self._is_new = self.env.step(action), False
        self._draw()
        return result

    def _draw(self) -> None:
        self._on_frame(*first_image(self.env))


def first_image(env: Any) -> tuple[Array, float]:
    """What an environment, or the first copy in a batch, draws. With its frame rate."""
    try:
        drawn = env.render() if hasattr(env, "render") else None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UserError(f"cannot be drawn: {error}", "env.id") from error
    except NotImplementedError:
        drawn = None
    if drawn is not None and hasattr(env, "num_envs") and len(drawn) and np.ndim(drawn[0]) == 3:
        drawn = drawn[0]
    image = np.asarray(drawn.cpu() if hasattr(drawn, "cpu") else drawn)  # type: ignore[union-attr]
    if image.ndim != 3 or image.shape[2] not in (3, 4):
        raise UserError('draws no RGB image with render_mode="rgb_array", so there is no video', "env.id")
    return image[..., :3], env.metadata.get("render_fps") or 30
