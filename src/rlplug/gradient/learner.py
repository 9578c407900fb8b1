"""Collects a segment, lets the algorithm learn from it, and repeats."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from rlplug.contracts.buffer import CountsSteps, MayBeLeftOut, RelabelsGoals
from rlplug.contracts.collector import Collector, CollectorTask
from rlplug.contracts.experience import Experience
from rlplug.contracts.learner import Learner, Served
from rlplug.contracts.model import Model
from rlplug.contracts.report import Report
from rlplug.gradient.actor import collector_task
from rlplug.gradient.addons import Addons
from rlplug.gradient.backlog import MOST_STEPS, Backlog
from rlplug.gradient.learned_state import LearnedState
from rlplug.gradient.model import UpdatedModel
from rlplug.gradient.normalizer import Normalizer
from rlplug.gradient.recording.function import Part
from rlplug.gradient.reset_steps import ResetSteps
from rlplug.gradient.stock_buffer import (
    buffer_state,
    load_buffer_state,
    make_buffer,
)
from rlplug.gradient.transforms.learner import LearnerTransforms
from rlplug.gradient.trunk import Trunk
from rlplug.gradient.update import Update
from rlplug.gradient.weights import FlatWeights
from rlplug.kit.schedule import Schedule
from rlplug.system.console import notice
from rlplug.system.errors import TrainingError
from rlplug.system.randomness import seed_globally

if TYPE_CHECKING:
    from rlplug.gradient.algorithm import GradientAlgorithm

INSPECTION_PERIOD = 1000
SAMPLED_STEPS, SAMPLED_IMAGES = 100_000, 1000
CHECKED = {
    ("next", "reward"): "a reward",
    "observation": "an observation",
    ("next", "observation"): "an observation",
}


class GradientLearner(Learner):
    """Drives a `GradientAlgorithm`, whose `learn` may use `update`, `log`, `buffer` and the step counts.

    A step is one action in one environment.
    """

    def __init__(self, algorithm: "GradientAlgorithm") -> None:
        self.setup = setup = algorithm.setup
        self.algorithm = algorithm
        say = cache(notice) if setup.team.index == 0 else lambda line: None
        self._options = options = algorithm.recording_options(setup.recipe.run.compile, say)
        self._addons = addons = Addons(algorithm, options) if setup.recipe.algorithm.inner else None
        objectives = (lambda: addons.join(algorithm.objectives())) if addons else algorithm.objectives
        self.flat = flat = FlatWeights(algorithm, objectives, setup.team.device)
        self.updates = [
            Update(algorithm.loss, objective, options, setup.team, algorithm.reward_scale, flat, addons)
            for objective in flat.objectives
        ]
        self.steps = 0
        """The run's step count, with the segment that is being learned from."""
        self.own_steps = 0
        """The steps that this learner has collected."""
        self.stored_since = 0
        """The run's step count when the buffer was last empty, from which a warm-up counts."""
        self._learned = LearnedState(algorithm, flat, self.updates)
        self._find_modules()
        self._may_have_changed = False
        is_large = setup.spaces.has_images or setup.spaces.sets or setup.segment_size >= MOST_STEPS
        self._backlog = None if is_large else Backlog()
        self._report = Report()
        self._numbers: tuple[Any, list[tuple[Any, Any]]] = None, []
        groups = setup.recipe.env.settings.groups or 1
        with ExitStack() as opened:
            self.envs = [opened.enter_context(closing(setup.make_env(groups))) for _ in range(groups)]
            self._own_envs = self.envs
            self._transforms = LearnerTransforms(setup, self.envs)
            self.envs = self._transforms.envs
            self._opened = opened.pop_all()
        self._reset_steps = ResetSteps(bool(setup.memory_size)) if self.envs[0].has_reset_steps else None

    @cached_property
    def buffer(self) -> Any:
        """The TorchRL `ReplayBuffer` that the recipe names."""
        buffer = make_buffer(self.setup, has_sequences=self.algorithm.replays == "sequences")
        if isinstance(buffer, CountsSteps):
            buffer.begin_at(self.stored_since)
        if isinstance(buffer, RelabelsGoals):
            buffer.use_environment(self._own_envs[0])
        return buffer

    @cached_property
    def collector(self) -> Collector:
        """Built on first use, since its graphs must see the tensors that `share` leaves."""
        choice = self.setup.recipe.collector
        assert choice is not None, "the algorithm's settings must derive from `GradientSettings`"
        collector: Collector = choice.load()(choice.settings, self.collector_task())
        collector.restart(self.setup.seed("environments"))
        return collector

    def collector_task(self) -> CollectorTask:
        algorithm, device = self.algorithm, self.setup.team.device
        trunks = [module for module in algorithm.policy.modules() if isinstance(module, Trunk)]
        keys = [*algorithm.keys, *(key for trunk in trunks for key in trunk.kept_keys)]
        # A buffer keeps its books in main memory, and reading them back would wait for the device.
        places = device, "cpu" if self.setup.recipe.buffer else device
        steps = algorithm.settings.segment_steps
        return collector_task(self.envs, self.policy_part, steps, keys, algorithm.next_keys, *places)

    @cached_property
    def policy_part(self) -> Part:
        return Part("policy", [self.algorithm.policy], self._options)

    def advance(self, now: int, steps: int) -> int:
        team, collector = self.setup.team, self.collector
        in_lockstep = team.size if team.average else 1
        taken = 0
        if self.setup.recipe.data and not self.own_steps and not len(self.buffer):
            self._fill_buffer(self.setup.experience())
        while taken < steps:
            self.move_schedules(now + taken * in_lockstep)
            if not team.all_agree(collector.fill(team.is_stopping)):
                break
            collected = collector.collect()
            if self._reset_steps:
                self._reset_steps.replace(collected)
            self._require_finite(collected)
            batch = collected.copy() if self._options.is_watched else collected
            taken += collector.frames_per_batch
            self.own_steps += collector.frames_per_batch
            self.steps = now + taken * in_lockstep
            # As late as can be: what another worker writes between this and the push is lost.
            for mirror in self._learned.mirrors:
                mirror.pull()
            if self._addons:
                self._addons.add_rewards(collected)
            due = self._due_for_statistics(collected)
            if due is not None and (rewards := self.algorithm.reward_scale) is not None:
                rewards.observe(due, team)
            if due is not None and self._has_no_statistics():  # the policy has seen nothing of this batch
                self._observe(due)
                due = None
            if self.own_steps % INSPECTION_PERIOD < collector.frames_per_batch:
                self.algorithm.inspect(batch, self)
            if self._options.is_watched:
                self.flat.mark()
            self.algorithm.learn(batch, self)
            if self._options.is_watched:
                self._look()
            if due is not None:  # last, so that a batch is learned from as it was seen
                self._observe(due)
            for mirror in self._learned.mirrors:
                mirror.push()
        return taken

    def move_schedules(self, steps: int) -> None:
        """Before each round of learning. It also takes in what callbacks have changed."""
        if self._may_have_changed:
            self._look()
        for schedule in self._schedules:
            schedule.move_to(steps)

    def fit_statistics(self, experience: Experience) -> None:
        """Gives those normalisers that have seen nothing the statistics of recorded steps."""
        for mirror in self._learned.mirrors:
            mirror.pull()
        count = min(len(experience), SAMPLED_IMAGES if self.setup.spaces.has_images else SAMPLED_STEPS)
        sample = experience.steps(np.arange(count) * len(experience) // count)
        for normalizer in (it for it in self._normalizers if not it.count):
            normalizer.observe(sample[:, None] if normalizer.is_image else sample[None], self.setup.team)
        if (
            (rewards := self.algorithm.reward_scale) is not None
            and not rewards.count
            and experience.has_rewards
        ):
            rewards.fit(experience.rewards, experience.is_first)
        for mirror in self._learned.mirrors:
            mirror.push()

    def _fill_buffer(self, experience: Experience) -> None:
        self.fit_statistics(experience)
        for segment in experience.segments(self.collector.num_envs):
            self.buffer.extend(segment)
            self.setup.team.is_stopping()  # shows that it has not hung

    def _due_for_statistics(self, batch: TensorDictBase) -> TensorDictBase | None:
        if not self._normalizers and self.algorithm.reward_scale is None:
            return None
        if self._backlog is None:
            return batch
        return self._backlog.add(batch, self.collector.frames_per_batch, self.own_steps)

    def _has_no_statistics(self) -> bool:
        return any(not it.is_image and not it.count for it in self._normalizers)

    def _observe(self, batch: TensorDictBase) -> None:
        for normalizer in self._normalizers:
            normalizer.observe(batch, self.setup.team)

    def _require_finite(self, batch: TensorDictBase) -> None:
        if batch is not self._numbers[0]:  # one that is refilled in place need not be searched again
            keys = [key for key in CHECKED if key in batch.keys(True)]
            found = [(key, batch[key].numpy() if batch[key].is_cpu else batch[key]) for key in keys]
            self._numbers = batch if batch.is_locked else None, found
        for key, numbers in self._numbers[1]:
            if not math.isfinite(numbers.sum()) and not math.isfinite(abs(numbers).max()):
                raise TrainingError(
                    f"The environment gave {CHECKED[key]} that is NaN, infinite or beyond float32."
                )

    def _look(self) -> None:
        """Takes in whatever code has done to the modules."""
        for update in self.updates if self._may_have_changed else ():
            update.look()
        self.flat.look()
        if self._layouts != self.flat.layouts:
            self._find_modules()
            for part in self._acting_parts:
                part.start_anew()
        for part in self._acting_parts:
            part.look()
        self._may_have_changed = False

    def _find_modules(self) -> None:
        modules = [module for root in (self.algorithm, *self.flat.objectives) for module in root.modules()]
        self._schedules = [module for module in modules if isinstance(module, Schedule)]
        self._normalizers = [module for module in modules if isinstance(module, Normalizer)]
        self._layouts, self._statistics = self.flat.layouts, self._learned.network_buffers()

    @property
    def server_updates(self) -> int | None:
        """The updates that parameter servers have made, if the runner has any."""
        count = self._learned.server_updates
        return None if count is None else int(count)

    def update(self, batch: TensorDictBase, objective: int = 0) -> dict[str, Tensor]:
        """One optimiser step on a minibatch. Returns the loss's results that are not scalars."""
        results = self.updates[objective](batch)
        if self._statistics and (team := self.setup.team).average:
            for table, name in self._statistics:  # as under DistributedDataParallel, the first rank's hold
                team.average(buffer := table[name] * (team.size * (team.index == 0)))
                table[name].data.copy_(buffer)
        return results

    def model_for_callbacks(self) -> Model:
        return UpdatedModel(self.algorithm, self.updates, self._look_before_next_use)

    def _look_before_next_use(self) -> None:
        self._may_have_changed = True
        for mirror in self._learned.mirrors:
            mirror.push()

    def restart_episodes(self) -> None:
        self.collector.restart(self.setup.seed(f"episodes after {self.own_steps}"))

    def change_environments(self, values: Mapping[str, Any]) -> None:
        for env in self._own_envs:
            env.change(values)

    def log(self, name: str, value: float) -> None:
        """Adds a value to a column of the metrics, where each row holds the mean since the last."""
        self._report.log(name, value)

    def report(self) -> Report:
        own, self._report = self._report, Report()
        own.episodes = [episode for env in self.envs for episode in env.take_episodes()]
        own.log("lr", float(self.updates[0].objective.lr.value))
        reports = [update.report() for update in self.updates]
        combined = Report.combine([own, *reports, *([self._addons.report()] if self._addons else [])])
        combined.updates = reports[0].updates  # further objectives learn from the same minibatches
        return combined

    def agent_state(self) -> dict[str, Any]:
        self._learned.refresh()
        return self._learned.marked(self.algorithm.policy.state_dict()) | self._transforms.agent_state()

    def load_agent_state(self, state: dict[str, Any]) -> None:
        self._learned.start_from(self._transforms.start_from(state))
        self._may_have_changed = True

    def state_dict(self) -> dict[str, Any]:
        rewards = self.algorithm.reward_scale
        choice, has_buffer = self.setup.recipe.buffer, "buffer" in vars(self)
        is_saved = choice is None or not isinstance(choice.settings, MayBeLeftOut) or choice.settings.saved
        # A run's first checkpoint needs none, and pickling an environment slows its attributes for good.
        has_episodes = "collector" in vars(self) or self.setup.recipe.env.settings.transforms
        return self._learned.state_dict() | {
            "collector": self.collector.state_dict() if has_episodes else None,
            **self._transforms.agent_state(),
            "parts": [part.state_dict() for part in self.parts],
            "buffer": buffer_state(self.buffer) if has_buffer and is_saved else None,
            "lost_buffer": has_buffer and not is_saved,
            "reward_sums": None if rewards is None else rewards.sums.tolist(),
            "backlog": self._backlog.state_dict() if self._backlog else [],
            "first_step": self._reset_steps.state_dict() if self._reset_steps else {},
            "steps": self.steps,
            "own_steps": self.own_steps,
            "stored_since": self.stored_since,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self._learned.load_state_dict(state)
        self.steps, self.own_steps = state["steps"], state["own_steps"]
        self.stored_since, self._may_have_changed = state["stored_since"], True
        self._look()
        for part, saved in zip(self.parts, state.get("parts", ()), strict=False):
            part.load_state_dict(saved)
        lost = []
        if state["buffer"] is not None:
            load_buffer_state(self.buffer, state["buffer"])
        elif state["lost_buffer"]:
            self.stored_since = self.steps
            lost.append("The buffer was not saved, so learning waits until a new one has warmed up.")
        if self._reset_steps:
            self._reset_steps.load_state_dict(state["first_step"])
        if self._backlog:
            self._backlog.load_state_dict(state.get("backlog", []))
        if self.algorithm.reward_scale is not None:
            self.algorithm.reward_scale.sums[:] = state["reward_sums"]
        if state["collector"] is not None and self.collector.load_state_dict(state["collector"]) is False:
            self.restart_episodes()
            lost.append(
                "The episodes under way start anew: the simulator's or the collector's state cannot be "
                "saved, is damaged, or is in someone else's run and needs --trust."
            )
        return lost

    def adopt(self, state: dict[str, Any], now: int) -> None:
        own = {key: it for key, it in self.algorithm.state_dict().items() if key.endswith("_extra_state")}
        self._learned.load_state_dict(state | {"algorithm": state["algorithm"] | own})
        self.own_steps, self.stored_since, self._may_have_changed = state["own_steps"], now, True
        self._transforms.start_from(state)
        self.restart_episodes()
        seed_globally(self.setup.seed(f"learning after {now}"))

    def share(self, shared: list[Tensor] | None) -> list[Tensor]:
        return self._learned.share(shared)

    def attach(self, push: Callable[[int, Tensor, float, float], None]) -> Served:
        return self._learned.serve(push)

    @property
    def parts(self) -> list[Part]:
        return [*self._acting_parts, *(update.part for update in self.updates)]

    @property
    def _acting_parts(self) -> list[Part]:
        return [self.policy_part, *([self._addons.part] if self._addons and self._addons.part else [])]

    def close(self) -> None:
        self._opened.close()
