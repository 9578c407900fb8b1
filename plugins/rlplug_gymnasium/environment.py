from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from functools import cache, cached_property
from inspect import signature
from typing import Any

from rlplug import (
    Array,
    Arrays,
    EnvironmentSource,
    Simulator,
    Spaces,
    Step,
    TransitionTable,
    UserError,
    VectorEnv,
    notice,
)
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.confirming import Disagreement, confirm
from rlplug_gymnasium.copies import Batch, Copies, open_batch
from rlplug_gymnasium.film import Film, draw_without_a_display
from rlplug_gymnasium.forks import Fork
from rlplug_gymnasium.maker import Maker
from rlplug_gymnasium.processes import Processes
from rlplug_gymnasium.toy_text import read_table

_say_once = cache(notice)


class GymnasiumSource(EnvironmentSource):
    """Holds the registration itself, so that one made in a script reaches the workers."""

    def __init__(self, settings: GymnasiumSettings, function: Callable[..., Any] | None = None) -> None:
        super().__init__(settings)
        self.maker = Maker(settings, function)
        self.may_remember_episodes = not self.maker.is_stock
        self._masked: bool | None = None

    def follow_spaces(self, spaces: Spaces) -> None:
        self._masked = spaces.masked

    def evaluation_copies(self) -> int:
        """One copy plays in turn what it would play alone. Processes are for simulators too slow for that."""
        return super().evaluation_copies() if self.maker.is_stock or self.settings.subprocess else 1

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        kind = Processes if self.settings.subprocess else open_batch
        return GymnasiumEnv(kind(self.maker, num_envs, None if training else self._masked))

    def make_filmed(self, on_frame: Callable[[Array, float], None]) -> VectorEnv:
        draw_without_a_display()
        maker = copy(self.maker)
        with suppress(TypeError):  # a function that takes no render_mode may set one itself
            if callable(maker.origin):
                signature(maker.origin).bind_partial(render_mode=None)
            kwargs = self.settings.kwargs | {"render_mode": "rgb_array"}
            maker.settings = self.settings.model_copy(update={"kwargs": kwargs})
        batch = open_batch(maker, 1, self._masked)
        if not isinstance(batch, Copies):
            batch.close()
            return super().make_filmed(on_frame)
        batch.envs[0] = Film(batch.envs[0], on_frame)
        return GymnasiumEnv(batch)

    def model(self) -> TransitionTable | None:
        return self._table

    @cached_property
    def _table(self) -> TransitionTable | None:
        with closing(open_batch(self.maker, 1)) as batch:
            try:
                table = read_table(batch.envs[0], batch.spaces.masked) if isinstance(batch, Copies) else None
            except UserError as error:
                raise UserError(f"its transition table is wrong: {error}", "env.id") from error
            if table is None or not isinstance(batch, Copies) or self.maker.is_stock:
                return table
            try:
                return confirm(table, batch.envs[0].unwrapped)
            except Disagreement as cause:
                _say_once(f"The table P of {self.settings.id} is not used, since {cause}.")
                return None


class GymnasiumEnv(VectorEnv):
    gives_parts = True

    def __init__(self, copies: Batch) -> None:
        super().__init__(copies.spaces, copies.count)
        self.copies: Any = copies
        self.steps_in_background = isinstance(copies, Processes)

    def follow_spaces(self, spaces: Spaces) -> None:
        super().follow_spaces(spaces)
        self.copies.follow(spaces)

    def reset_for_one_episode(self, seed: int) -> Arrays:
        return self.copies.reset_once(seed)

    def reset_arrays(self, seed: int | None) -> Arrays:
        return self.copies.reset(seed)

    def step_arrays(self, actions: Array) -> Step:
        return self._counted(*self.copies.step(actions))

    def send(self, actions: Array) -> None:
        self.copies.send(actions)

    def receive(self) -> Step:
        return self._counted(*self.copies.receive())

    def save_simulators(self) -> bytes | None:
        return self.copies.save()

    def load_simulators(self, saved: bytes) -> bool:
        return self.copies.load(saved)

    def change(self, values: Mapping[str, Any]) -> None:
        self.copies.change(values)

    def call(self, name: str, *arguments: Any) -> Any:
        results = self.copies.call((name, arguments))
        return results[0] if results else super().call(name)

    def raw_observations(self) -> Sequence[Any] | None:
        return self.copies.latest if isinstance(self.copies, Copies) else None

    def fork(self, index: int) -> Simulator:
        if not isinstance(self.copies, Copies):
            raise UserError("planning needs a Gymnasium environment, without env.subprocess", "env.id")
        return Fork(self.copies.envs[index], self.spaces.masked)

    def _counted(self, step: Step, raw_rewards: Array, infos: dict[int, dict[str, float]]) -> Step:
        self.tally(raw_rewards, step.final, infos)
        return step

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.copies.close()
        super().close()
