from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from ale_py.registration import rom_id_to_name
from ale_py.vector_env import AtariVectorEnv
from gymnasium.spaces import Box

from rlplug import Array, Arrays, EnvironmentSource, Spaces, Step, UserError, VectorEnv, suggest
from rlplug_atari import ID_PATTERN, AtariSettings
from rlplug_atari.scores import RANDOM_AND_HUMAN
from rlplug_atari.screens import Stacker

TWO_PLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}
SHORTEST_PUBLISHED_GAME = 18_000  # frames, which are five minutes


@cache
def _screen_shape(game: str) -> tuple[int, int]:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.loadROM(roms.get_rom_path(game))
    return emulator.getScreenDims()


class AtariSource(EnvironmentSource):
    def __init__(self, settings: AtariSettings) -> None:
        super().__init__(settings)
        games = {rom_id_to_name(rom): rom for rom in roms.get_all_rom_ids() if rom not in TWO_PLAYER_ONLY}
        match = ID_PATTERN.fullmatch(settings.id)
        name = (match["game"] or match["old_game"]).replace("_", "").lower() if match else None
        found = [rom for title, rom in games.items() if title.lower() == name]
        if not found:
            advice = suggest(settings.id, (f"ALE/{title}-v5" for title in games))
            raise UserError(f"ale-py has no game {settings.id!r}. {advice}")
        self.game = found[0]
        self.screen_shape = _screen_shape(self.game)

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        return AtariEnv(self, num_envs, cores, training)

    def make_filmed(self, on_frame: Callable[[Array, float], None]) -> VectorEnv:
        return FilmedAtariEnv(self, on_frame)

    def emulators(self, count: int, cores: int, is_grey: bool = True) -> AtariVectorEnv:
        settings = self.settings
        ALEInterface.setLoggerMode(LoggerMode.Error)
        return AtariVectorEnv(
            self.game,
            count,
            num_threads=min(cores, count),
            autoreset_mode="SameStep",
            frameskip=settings.frame_skip,
            maxpool=settings.max_pool and settings.frame_skip > 1,
            grayscale=is_grey,
            stack_num=1,
            img_height=self.screen_shape[0],
            img_width=self.screen_shape[1],
            noop_max=settings.noop_max,
            repeat_action_probability=settings.sticky_actions,
            use_fire_reset=settings.fire_on_reset,
            full_action_space=settings.full_action_space,
            max_num_frames_per_episode=settings.max_frames,
            reward_clipping=False,
        )

    def describe_score(self, score: float) -> dict[str, float]:
        if self.game not in RANDOM_AND_HUMAN or self.settings.max_frames < SHORTEST_PUBLISHED_GAME:
            return {}
        random, human = RANDOM_AND_HUMAN[self.game]
        return {"human_normalized_percent": 100 * (score - random) / (human - random)}


class AtariEnv(VectorEnv):
    """Clips rewards and ends lives itself: ale-py's options lose the raw score, or restart the game."""

    steps_in_background = True

    def __init__(self, source: AtariSource, num_envs: int, cores: int, training: bool) -> None:
        settings, (height, width) = source.settings, source.screen_shape
        emulators = source.emulators(num_envs, cores)
        size, frames = settings.screen_size, settings.frame_stack
        # Users pass stacks to `Agent.act` as ale-py and Gymnasium make them, with the frames first.
        stacks = Box(0, 255, (frames, size, size), np.uint8)
        super().__init__(Spaces(stacks, emulators.single_action_space, frames), num_envs)
        # With few cores, or few copies, handing work to a thread costs more than it saves.
        self._in_thread = cores >= 4 and num_envs >= 4
        self._stacker = Stacker(height, width, size, frames, cores if self._in_thread else 1)
        self._receiver = ThreadPoolExecutor(1, "emulators")
        self.emulators: Any = emulators
        self._clips = training and settings.clip_rewards
        self._ends_lives = training and settings.terminal_on_life_loss

    def reset_arrays(self, seed: int | None) -> Arrays:
        screens, info = self.emulators.reset(seed=seed)
        self._lives = info["lives"]
        self._stacks = self._stacker.push(self._stacker.blank(self.num_envs), screens[:, 0])
        return {"pixels": self._stacks}

    def step_arrays(self, actions: Array) -> Step:
        self.emulators.send(actions)
        return self._finish_step()

    def send(self, actions: Array) -> None:
        self.emulators.send(actions)
        if self._in_thread:
            self._next_step = self._receiver.submit(self._finish_step)

    def receive(self) -> Step:
        return self._next_step.result() if self._in_thread else self._finish_step()

    def _finish_step(self) -> Step:
        screens, rewards, terminated, truncated, info = self.emulators.recv()
        over, final = terminated | truncated, {}
        for index in over.nonzero()[0].tolist():
            last = self._stacker.push(self._stacks[index, None], info["final_obs"][index])
            final[index] = {"pixels": last[0]}
            self._stacks[index] = 0
        self._stacks = screens = self._stacker.push(self._stacks, screens[:, 0])
        self.tally(rewards, final)
        if self._ends_lives:
            lost = (info["lives"] < self._lives) & ~over
            self._lives = info["lives"]
            final |= {index: {"pixels": screens[index]} for index in lost.nonzero()[0].tolist()}
            terminated = terminated | lost
        # Rewards are whole numbers, so clipping them is taking their sign.
        return Step(
            {"pixels": screens}, np.sign(rewards) if self._clips else rewards, terminated, truncated, final
        )

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._receiver.shutdown()
        self._stacker.close()
        self.emulators = None  # ale-py stops its threads only when the object is freed
        super().close()


class FilmedAtariEnv(AtariEnv):
    """A second emulator plays the same game in colour, since the agent's own gives only grey."""

    def __init__(self, source: AtariSource, on_frame: Callable[[Array, float], None]) -> None:
        super().__init__(source, 1, 1, training=False)
        self._twin: Any = source.emulators(1, 1, is_grey=False)
        self._on_frame, self._rate = on_frame, 60 / source.settings.frame_skip

    def reset_arrays(self, seed: int | None) -> Arrays:
        self._twin.reset(seed=seed)
        return super().reset_arrays(seed)

    def step_arrays(self, actions: Array) -> Step:
        screens, _, terminated, truncated, info = self._twin.step(actions)
        screen = (info["final_obs"] if terminated[0] or truncated[0] else screens)[0, 0]
        self._on_frame(screen.repeat(2, 0).repeat(3, 1), self._rate)  # its pixels are wider than high
        return super().step_arrays(actions)
