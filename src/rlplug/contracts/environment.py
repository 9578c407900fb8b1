"""What an environment plugin provides: a batch of environments that is a TorchRL `EnvBase`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase

from rlplug.contracts.conversions import torch_type
from rlplug.contracts.report import Episode, info_means
from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.contracts.step import Simulator, Step, Tally
from rlplug.contracts.transition_table import TransitionTable
from rlplug.system.errors import UserError


class VectorEnv(EnvBase):
    """Environments that step together on NumPy arrays and restart by themselves.

    A subclass writes `reset_arrays` and `step_arrays`, and calls `tally` once a step. The host's collector
    calls those directly; TorchRL's `reset`, `step` and `rollout` are derived from them.
    """

    steps_in_background = False
    """True if it has `send` and `receive`, between which the caller is free to do other work."""
    gives_parts = False
    """True if its arrays come from `spaces.encode`, or else have each of `spaces.parts` when asked."""
    settled: Mapping[str, Any] = {}
    """Keys of `[env]` whose values only show once it is made, such as the size of a fixed batch."""
    suggested: Mapping[str, Any] = {}
    """The same for defaults, which give way to the recipe."""
    has_reset_steps = False
    """True if a copy spends a step on restarting. That step terminates, and has NaN for its reward."""

    def __init__(self, spaces: Spaces, num_envs: int) -> None:
        super().__init__(batch_size=[num_envs])
        self.spaces, spaces.can_keep_parts = spaces, self.gives_parts
        self.num_envs = num_envs
        self.tally = Tally(num_envs)
        self.idle: set[int] = set()
        """Copies whose episodes an evaluation no longer counts, so that a search need not work on them."""
        self._seed: int | None = None
        self._upcoming: Arrays = {}
        self._stands_still = False
        self._describe_to_torchrl()

    def follow_spaces(self, spaces: Spaces) -> None:
        """From now on its arrays have the order and the scales that the run's agent knows."""
        before = self.spaces.fields
        self.spaces.follow(spaces)
        if before != self.spaces.fields:
            self._describe_to_torchrl()

    def _describe_to_torchrl(self) -> None:
        spaces, num_envs = self.spaces, self.num_envs
        observations = {
            key: Unbounded((num_envs, *field.shape), dtype=torch_type(field.dtype))
            for key, field in (spaces.observations | spaces.parts).items()
        }
        if spaces.masked:
            shape = (num_envs, *spaces.fields["action_mask"].shape)
            observations["action_mask"] = Binary(shape=shape, dtype=torch.bool)
        self.observation_spec = Composite(observations, shape=[num_envs])
        self.reward_spec = Unbounded((num_envs, 1))
        flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
        self.done_spec = Composite(
            done=flag, terminated=flag.clone(), truncated=flag.clone(), shape=[num_envs]
        )
        shape = (num_envs, *spaces.action.shape)
        if spaces.action_kind == "discrete":
            self.action_spec = Categorical(spaces.action_counts[0], shape)
        elif spaces.action_kind == "multi-discrete":
            self.action_spec = MultiCategorical(list(spaces.action_counts), shape)
        else:
            self.action_spec = Unbounded(shape)

    @abstractmethod
    def reset_arrays(self, seed: int | None) -> Arrays:
        """Starts a new episode everywhere. Environment `i` is seeded with `seed + i`."""

    @abstractmethod
    def step_arrays(self, actions: Array) -> Step:
        """Takes one step everywhere. The arrays need only last until the next call."""

    def send(self, actions: Array) -> None:
        """Begins a step."""
        raise NotImplementedError

    def receive(self) -> Step:
        """Waits for the step that `send` began."""
        raise NotImplementedError

    def save_simulators(self) -> bytes | None:
        """The copies in mid-episode, pickled, or None if they cannot be saved."""
        return None

    def load_simulators(self, saved: bytes) -> bool:
        """False if they would not go on exactly as the saved ones. They are then restarted."""
        return False

    def save_episodes(self) -> dict[str, Any]:
        """The episodes under way, for a learner's state."""
        return {"pickle": self.save_simulators(), "tally": self.tally.state_dict()}

    def load_episodes(self, state: dict[str, Any]) -> bool:
        """False if they could not be restored, and must be restarted."""
        if state["pickle"] is None or not self.load_simulators(state["pickle"]):
            return False
        self.tally.load_state_dict(state["tally"])
        return True

    def change(self, values: Mapping[str, Any]) -> None:
        """Gives every copy these values, by name, for a curriculum. A reset follows."""
        raise UserError("this environment's plugin cannot change it during a run", "curriculum.stages")

    def call(self, name: str, *arguments: Any) -> Any:
        """The result of a method of one copy. Raises `AttributeError` if it has none of that name."""
        raise AttributeError(name)

    def raw_observations(self) -> Sequence[Any] | None:
        """What to act on next, as each copy gave it, if that is at hand."""
        return None

    def fork(self, index: int) -> Simulator:
        """One copy as it is now, for an agent that plans."""
        raise UserError("its state cannot be copied, so no agent can plan in it", "env.id")

    def reset_for_one_episode(self, seed: int) -> Arrays:
        """`reset_arrays` for an evaluation, which looks at no copy again once its episode has ended."""
        return self.reset_arrays(seed)

    def restart(self, seed: int | None, for_one_episode: bool = False) -> Arrays:
        """`reset_arrays`, forgetting the episodes under way."""
        self.tally.forget_unfinished()
        self.idle.clear()
        return self.reset_for_one_episode(seed or 0) if for_one_episode else self.reset_arrays(seed)

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        return self.tally.take_episodes()

    def standing(self) -> tuple[Arrays, Array]:
        """After TorchRL's `step` or `reset`: what to act on next, and where an episode has just begun."""
        return self._upcoming, self._restarted

    def stand_at(self, observation: Arrays, is_first: Array) -> None:
        """Has TorchRL's next `reset` give this observation, and leave the simulators as they are."""
        self._upcoming, self._restarted, self._stands_still = observation, is_first, True

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        asked = None if tensordict is None else tensordict.get("_reset", None)
        if self._stands_still:
            self._stands_still = False
        elif asked is None or not self._upcoming:
            self._upcoming, self._restarted = self.restart(self._seed), np.ones(self.num_envs, bool)
            self._seed = None
        elif (asked.flatten().numpy() & ~self._restarted).any():
            raise NotImplementedError("A VectorEnv cannot reset single environments in mid-episode")
        return self._tensors(self._upcoming)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        step = self.step_arrays(tensordict["action"].cpu().numpy())
        self._upcoming, self._restarted = step.observation, step.terminated | step.truncated
        flags = {"terminated": step.terminated, "truncated": step.truncated}
        columns = {
            "reward": step.reward.astype(np.float32),
            "done": step.terminated | step.truncated,
            **flags,
        }
        return self._tensors(step.next_observation() | {key: it[:, None] for key, it in columns.items()})

    def _tensors(self, arrays: Arrays) -> TensorDictBase:
        return TensorDict({key: torch.tensor(value) for key, value in arrays.items()}, self.batch_size)


class EnvironmentSource(ABC):
    """Makes the environments that one `[env]` table describes. It is pickled to reach the workers.

    Its constructor and `make` raise `UserError` for a table that describes nothing they can build. The
    constructor also gets the function that makes the environment, if `rlplug.run` was given one.
    """

    may_remember_episodes = False
    """True if an episode may depend on those that its copy has played before, and not on its seed alone."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def follow_spaces(self, spaces: Spaces) -> None:  # noqa: B027
        """Tells it the spaces of the run's agent, before it makes the environments that the agent meets."""

    def evaluation_copies(self) -> int:
        """How many copies an evaluation plays side by side, if the recipe does not say."""
        return int(self.settings.num_envs)

    @abstractmethod
    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        """A batch that may keep `cores` busy. Aids to learning apply only when `training`."""

    def make_sole(self, cores: int) -> VectorEnv:
        """Under `single_instance`: one copy or, if one simulator holds a batch, all `num_envs`."""
        return self.make(1, cores=cores, training=True)

    def make_filmed(self, on_frame: Callable[[Array, float], None]) -> VectorEnv:
        """One copy for evaluation, which passes on each RGB image [height, width, 3], and the frame rate."""
        raise UserError("cannot be drawn, so there is no video of it", "env.id")

    def describe_score(self, score: float) -> dict[str, float]:
        """Other views of a mean return, by name, to show beside it."""
        return {}

    def describe_episodes(self, episodes: list[Episode]) -> dict[str, float]:
        """What an evaluation shows beside its mean return."""
        return self.describe_score(fmean(it.score for it in episodes)) | info_means(episodes)

    def faults(self) -> Iterable[str]:
        """For the conformance kit: tests what else it promises, and words each breach as a predicate."""
        return ()

    def model(self) -> TransitionTable | None:
        """For an environment whose observation is the number of its state."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called when the run is over."""


def require_fit(own: Spaces, saved: Spaces, key: str | None = None) -> None:
    if differences := own.differences(saved):
        raise UserError(
            f"is not the environment that the agent was trained on: {'; '.join(differences)}", key
        )


def make_bound(make: Callable[[], VectorEnv], spaces: Spaces, is_first_copy: bool) -> VectorEnv:
    """Environments for an agent that has these spaces."""
    try:
        env = make()
    except Exception as error:
        if is_first_copy or isinstance(error, UserError):
            raise
        raise UserError(
            f"a further copy could not be made, though the first could ({type(error).__name__}: {error}). "
            "If there can be only one, set env.single_instance; if one in each process, env.subprocess.",
            "env.id",
        ) from error
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        require_fit(env.spaces, spaces, "env.id")
        env.follow_spaces(spaces)
        on_failure.pop_all()
    return env


class SoleInstance(EnvironmentSource):
    """Lends one environment to all who ask, for a simulator that cannot be opened twice."""

    def __init__(self, source: EnvironmentSource) -> None:
        super().__init__(source.settings)
        self.source = source
        self._env: VectorEnv | None = None

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        if self._env is None:
            self._env = self.source.make_sole(cores)
            self._env.close = lambda **_: None  # type: ignore[method-assign]
        return self._env

    def follow_spaces(self, spaces: Spaces) -> None:
        self.source.follow_spaces(spaces)

    def describe_episodes(self, episodes: list[Episode]) -> dict[str, float]:
        return self.source.describe_episodes(episodes)

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            type(env).close(env)
