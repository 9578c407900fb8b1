from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from copy import copy
from functools import cache, cached_property
from inspect import signature
from typing import Any

from rlplug import (
    Array,
    Arrays,
    EnvironmentSource,
    Episode,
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
from rlplug_gymnasium.maker import Maker, close, has_several_agents, is_batched, is_torchrl
from rlplug_gymnasium.processes import Processes
from rlplug_gymnasium.toy_text import read_table

_say_once = cache(notice)


class GymnasiumSource(EnvironmentSource):
    """Holds the registration itself, so that one made in a script reaches the workers."""

    def __init__(self, settings: GymnasiumSettings, function: Callable[..., Any] | None = None) -> None:
        super().__init__(settings)
        self.maker = Maker(settings, function)
        self.may_remember_episodes = not self.maker.is_stock
        self._spaces: Spaces | None = None

    def follow_spaces(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def describe_episodes(self, episodes: list[Episode]) -> dict[str, float]:
        if not (self._spaces and self._spaces.groups):
            return super().describe_episodes(episodes)
        from rlplug_gymnasium.agents.scores import describe_groups, without_scores

        return describe_groups(episodes, self.settings.opponents) | super().describe_episodes(
            without_scores(episodes)
        )

    def evaluation_copies(self) -> int:
        """One copy plays in turn what it would play alone. Processes are for simulators too slow for that."""
        is_parallel = self.maker.is_stock or self.settings.subprocess or self.maker.takes_num_envs
        is_parallel = is_parallel or bool(self.settings.agent_groups)
        return super().evaluation_copies() if is_parallel else 1

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        if self.settings.subprocess:
            return GymnasiumEnv(Processes(self.maker, num_envs, _masked(self._spaces, training)))
        return _open(self.maker, num_envs, num_envs, self._spaces, training)

    def make_sole(self, cores: int) -> VectorEnv:
        if self.settings.subprocess:
            return super().make_sole(cores)
        return _open(self.maker, self.settings.num_envs, 1, None, True)

    def make_filmed(self, on_frame: Callable[[Array, float], None]) -> VectorEnv:
        draw_without_a_display()
        maker = copy(self.maker)
        with suppress(TypeError):  # a function that takes no render_mode may set one itself
            if callable(maker.origin):
                signature(maker.origin).bind_partial(render_mode=None)
            kwargs = self.settings.kwargs | {"render_mode": "rgb_array"}
            maker.settings = self.settings.model_copy(update={"kwargs": kwargs})
        env: Any = _open(maker, 1, 1, self._spaces, False)
        if not isinstance(env, GymnasiumEnv):
            env.on_frame = on_frame
        elif isinstance(batch := env.copies, Copies):
            batch.envs[0] = Film(batch.envs[0], on_frame)
        else:
            env.close()
            return super().make_filmed(on_frame)
        return env

    def model(self) -> TransitionTable | None:
        return self._table

    @cached_property
    def _table(self) -> TransitionTable | None:
        with closing(_open(self.maker, 1, 1, None, True)) as env:
            batch = env.copies if isinstance(env, GymnasiumEnv) else None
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


def _masked(known: Spaces | None, training: bool) -> bool | None:
    return None if training or known is None else known.masked


def _open(maker: Maker, rows: int, copies: int, known: Spaces | None, training: bool) -> VectorEnv:
    """One batched simulator with so many `rows`, or else so many `copies` of a single one."""
    first, masked = maker(rows), _masked(known, training)
    if has_several_agents(first):
        from rlplug_gymnasium.agents.world import World

        return World(first, maker, copies, known, training)
    is_whole_batch = is_torchrl(first) and first.ndim == 1 and first.batch_size[0] >= copies
    if not (is_whole_batch or is_batched(first)):
        return GymnasiumEnv(open_batch(maker, copies, masked, first))
    from rlplug_gymnasium.batched import Batched
    from rlplug_gymnasium.torchrl_copies import TorchRLBatch

    with ExitStack() as on_failure:
        on_failure.callback(close, first)
        env = Batched(TorchRLBatch(first, maker.settings) if is_whole_batch else first, maker, masked)
        on_failure.pop_all()
    return env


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
