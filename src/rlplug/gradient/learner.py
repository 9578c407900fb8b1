"""Collects a segment, lets the algorithm learn from it, and repeats."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlplug.gradient.collector import VectorCollector
from rlplug.gradient.cuda import Mirror
from rlplug.gradient.network import Trunk
from rlplug.gradient.normalizer import Normalizer
from rlplug.gradient.optimizers import OptimizerState
from rlplug.gradient.schedule import Schedule
from rlplug.gradient.update import Update
from rlplug.learner import Learner, Report, Served
from rlplug.machine import seed_globally

if TYPE_CHECKING:
    from rlplug.gradient.algorithm import GradientAlgorithm

INSPECTION_PERIOD = 1000


class GradientLearner(Learner):
    """Drives a `GradientAlgorithm`, whose `learn` may use `update`, `log`, `buffer` and the step counts.

    A step is one action in one environment.
    """

    def __init__(self, algorithm: "GradientAlgorithm") -> None:
        self.setup = setup = algorithm.setup
        self.algorithm = algorithm
        objectives = nn.ModuleList(algorithm.objectives()).to(setup.team.device)
        self.updates = [
            Update(algorithm.loss, each, algorithm.mode, setup.team, algorithm.reward_scale)  # type: ignore[arg-type]
            for each in objectives
        ]
        self.steps = 0
        """The run's step count, with the segment that is being learned from."""
        self.own_steps = 0
        """The steps that this learner has collected."""
        self.stored_since = 0
        """The run's step count when the buffer was last empty, from which a warm-up counts."""
        self._served: Served | None = None
        self._mirrors: list[Mirror] = []
        modules = [*algorithm.modules(), *objectives.modules()]
        self._schedules = [module for module in modules if isinstance(module, Schedule)]
        self._normalizers = [module for module in modules if isinstance(module, Normalizer)]
        self._report = Report()
        # TorchRL's losses keep their settings in buffers, which a checkpoint must not put back.
        self._scalars = {key: it.clone() for key, it in algorithm.named_buffers() if it.ndim == 0}
        if setup.team.average:  # unlike machines may round the same initialisation differently
            for tensor in [update.weights for update in self.updates] + [
                it[0] for it in self._learned_buffers()
            ]:
                if tensor.is_floating_point():
                    setup.team.average(tensor)
        groups = setup.recipe.env.settings.groups or 1
        with ExitStack() as opened:
            self.envs = [opened.enter_context(closing(setup.make_env(groups))) for _ in range(groups)]
            self._opened = opened.pop_all()

    @cached_property
    def buffer(self) -> Any:
        """The TorchRL `ReplayBuffer` that the recipe names."""
        choice = self.setup.recipe.buffer
        assert choice is not None, "the algorithm's record needs `buffer` among its defaults"
        buffer = choice.load()(choice.settings, self.setup)
        if hasattr(buffer, "begin_at"):
            buffer.begin_at(self.stored_since)
        return buffer

    @cached_property
    def collector(self) -> VectorCollector:
        """Built on first use, since its graphs must see the tensors that `share` leaves."""
        algorithm = self.algorithm
        trunks = [module for module in algorithm.policy.modules() if isinstance(module, Trunk)]
        return VectorCollector(
            self.envs,
            algorithm.policy,
            algorithm.settings.segment_steps,
            seed=self.setup.seed("environments"),
            keys=[*algorithm.keys, *(key for trunk in trunks for key in trunk.kept_keys)],
            next_keys=algorithm.next_keys,
            mode=algorithm.mode,
            device=self.setup.team.device,
            # A buffer keeps its books in main memory, and reading them back would wait for the device.
            batch_device="cpu" if self.setup.recipe.buffer else self.setup.team.device,
        )

    def advance(self, now: int, steps: int) -> int:
        team, collector = self.setup.team, self.collector
        in_lockstep = team.size if team.average else 1
        taken = 0
        while taken < steps:
            for schedule in self._schedules:
                schedule.move_to(now + taken * in_lockstep)
            if not team.all_agree(collector.fill(team.is_stopping)):
                break
            batch = collector.collect()
            taken += collector.frames_per_batch
            self.own_steps += collector.frames_per_batch
            self.steps = now + taken * in_lockstep
            # As late as can be: what another worker writes between this and the push is lost.
            for mirror in self._mirrors:
                mirror.pull()
            if (rewards := self.algorithm.reward_scale) is not None:
                rewards.observe(batch, team)
            if self.own_steps % INSPECTION_PERIOD < collector.frames_per_batch:
                self.algorithm.inspect(batch, self)
            self.algorithm.learn(batch, self)
            # Last, so that a batch is learned from as it was seen.
            for normalizer in self._normalizers:
                normalizer.observe(batch, team)
            for mirror in self._mirrors:
                mirror.push()
        return taken

    @property
    def server_updates(self) -> int | None:
        """The updates that parameter servers have made, if the runner has any."""
        return None if self._served is None else int(self._served.updates)

    def update(self, batch: TensorDictBase, objective: int = 0) -> dict[str, Tensor]:
        """One optimiser step on a minibatch. Returns the loss's results that are not scalars."""
        return self.updates[objective](batch)

    def restart_episodes(self) -> None:
        self.collector.set_seed(self.setup.seed(f"episodes after {self.own_steps}"))

    def log(self, name: str, value: float) -> None:
        """Adds a value to a column of the metrics, where each row holds the mean since the last."""
        self._report.log(name, value)

    def report(self) -> Report:
        own, self._report = self._report, Report()
        own.episodes = [episode for env in self.envs for episode in env.take_episodes()]
        own.log("lr", float(self.updates[0].objective.lr.value))
        reports = [update.report() for update in self.updates]
        combined = Report.combine([own, *reports])
        combined.updates = reports[0].updates  # further objectives learn from the same minibatches
        return combined

    def agent_state(self) -> dict[str, Any]:
        self._refresh()
        return self.algorithm.policy.state_dict()

    def load_agent_state(self, state: dict[str, Any]) -> None:
        self.algorithm.policy.load_state_dict(state)
        for update in self.updates:
            update.state.weights.copy_(update.weights)
        for name, targets in self.algorithm.loss.named_children():
            if name.startswith("target_") and name.endswith("_params"):
                targets.data.update_(getattr(self.algorithm.loss, name.removeprefix("target_")).data)
        for mirror in self._mirrors:
            mirror.push(is_forced=True)

    def state_dict(self) -> dict[str, Any]:
        self._refresh()
        now, rewards = dict(self.algorithm.named_buffers()), self.algorithm.reward_scale
        choice, has_buffer = self.setup.recipe.buffer, "buffer" in vars(self)
        is_saved = getattr(choice and choice.settings, "saved", True)
        return {
            "algorithm": self.algorithm.state_dict(),
            "constants": [key for key, first in self._scalars.items() if torch.equal(now[key], first)],
            "optimizers": [update.state._asdict() for update in self.updates],
            "collector": self.collector.state_dict(),
            "buffer": self.buffer.state_dict() if has_buffer and is_saved else None,
            "lost_buffer": has_buffer and not is_saved,
            "reward_sums": None if rewards is None else rewards.sums.tolist(),
            "steps": self.steps,
            "server_updates": self.server_updates or 0,
            "own_steps": self.own_steps,
            "stored_since": self.stored_since,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self._load_learned(state, state["algorithm"])
        self.steps, self.own_steps, self.stored_since = (
            state["steps"],
            state["own_steps"],
            state["stored_since"],
        )
        losses = []
        if state["buffer"] is not None:
            self.buffer.load_state_dict(state["buffer"])
        elif state["lost_buffer"]:
            self.stored_since = self.steps
            losses.append("The buffer was not saved, so learning waits until a new one has warmed up.")
        if self.algorithm.reward_scale is not None:
            self.algorithm.reward_scale.sums[:] = state["reward_sums"]
        if not self.collector.load_state_dict(state["collector"]):
            self.restart_episodes()
            losses.append(
                "The episodes under way start anew: the simulator's state cannot be saved, or it is in "
                "someone else's run and needs --trust."
            )
        return losses

    def adopt(self, state: dict[str, Any], now: int) -> None:
        own = {key: it for key, it in self.algorithm.state_dict().items() if key.endswith("_extra_state")}
        self._load_learned(state, state["algorithm"] | own)
        self.own_steps, self.stored_since = state["own_steps"], now
        self.restart_episodes()
        seed_globally(self.setup.seed(f"learning after {now}"))

    def _load_learned(self, state: dict[str, Any], algorithm: dict[str, Any]) -> None:
        constants = {key: self._scalars[key] for key in state.get("constants", ()) if key in algorithm}
        self.algorithm.load_state_dict(algorithm | constants)
        for update, saved in zip(self.updates, state["optimizers"], strict=True):
            for name, tensor in update.state._asdict().items():
                tensor.copy_(saved[name])
        if self._served is not None:
            self._served.updates.fill_(state.get("server_updates", 0))
        for mirror in self._mirrors:
            mirror.push()

    def share(self, shared: list[Tensor] | None) -> list[Tensor]:
        """Shares the optimisers' state and every saved buffer, such as a target network."""
        buffers = self._learned_buffers()
        if shared is None:
            own = [tensor for update in self.updates for tensor in update.state] + [it[0] for it in buffers]
            shared = [tensor.detach().to("cpu", copy=True).share_memory_() for tensor in own]
        tensors, is_mirrored = iter(shared), self.setup.team.device != "cpu"
        for update in self.updates:
            update.state = OptimizerState(*(next(tensors) for _ in update.state))
            update.is_mirrored = is_mirrored
        for aliases, tensor in zip(buffers, tensors, strict=True):
            if is_mirrored:
                self._mirrors.append(Mirror(aliases, tensor))
                continue
            for buffer in aliases:
                buffer.data = tensor
        self._refresh()
        return shared

    def attach(self, push: Callable[[int, Tensor, float, float], None]) -> Served:
        for index, update in enumerate(self.updates):
            update.push = partial(push, index)
        averaging = [*self._normalizers, *filter(None, [self.algorithm.reward_scale])]
        self._served = Served(
            [update.state for update in self.updates],
            [update.objective.settings for update in self.updates],
            [buffer for module in averaging for buffer in module.buffers()],
            torch.zeros((), dtype=torch.int64),
        )
        return self._served

    def close(self) -> None:
        self._opened.close()

    def _refresh(self) -> None:
        for update in self.updates:
            update.refresh()
        for mirror in self._mirrors:
            mirror.pull()

    def _learned_buffers(self) -> list[list[Tensor]]:
        """Each saved buffer with its aliases: a TorchRL loss has its own handles on a module's tensors."""
        state = self.algorithm.state_dict().values()
        saved = {value.data_ptr() for value in state if isinstance(value, Tensor)}
        aliases: dict[int, list[Tensor]] = {}
        for buffer in self.algorithm.buffers():
            if buffer.data_ptr() in saved:
                aliases.setdefault(buffer.data_ptr(), []).append(buffer)
        return list(aliases.values())
