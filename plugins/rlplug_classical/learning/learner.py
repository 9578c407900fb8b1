"""Drives the compiled loop. A step is one action, drawn from the model or taken in the environment."""

import math
import sys
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from numba import typeof
from numba.core.event import Listener, install_listener

from rlplug import Array, Arrays, Learner, Report, Setup, TrainingError, UserError, VectorEnv, usable_memory
from rlplug.kit import generator
from rlplug_classical.agent import LinearAgent
from rlplug_classical.algorithm import Classical, tensors
from rlplug_classical.drawing import Model
from rlplug_classical.features import Matrix, States, make_features
from rlplug_classical.learning import loop
from rlplug_classical.learning import memory as names
from rlplug_classical.learning.memory import Memory, Rule
from rlplug_classical.learning.truth import Truth
from rlplug_classical.policies import read_policy

MOST_EQUATIONS = 4096
STEPS_AT_ONCE = 20_000  # between two looks for a signal
BYTES_OF_KNOWN_STATES = 2**26
DIVERGENCE = 1e6  # times the largest reward or first weight
ALMOST_ONE = 1 - 1e-12  # of tied actions, the one that earns sooner wins, and not one that goes in circles
FROM_THE_RECIPE = ("policy", "behaviour")


class _Notice(Listener):
    is_given = False

    def on_start(self, event: Any) -> None:
        if not self.is_given:
            print("Compiling the classical methods. Later runs will find them in the cache.", file=sys.stderr)
        self.is_given = True

    def on_end(self, event: Any) -> None:
        pass


class Experience(Classical, Learner):
    has_action_values = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, table = self.settings, self.table
        self.features, self.states = make_features(settings, setup.spaces, table), States.of(setup.spaces)
        power = settings.lr_power if settings.lr_schedule == "robbins-monro" else 0.0
        self.rule = self.complete(
            Rule(names.N_STEP, settings.gamma, settings.lr, power, self.features.lr_scale)
        )
        if settings.gamma == 1 and self.rule.acting in (names.EPSILON_GREEDY, names.BOLTZMANN):
            self.rule = self.rule._replace(gamma=ALMOST_ONE)
        self.memory = self._make_memory(self.rule, setup.spaces.action_counts[0])
        self.draws = table is not None and settings.use_model and self.features.of_states
        self._first_size, self._updates = abs(self.memory.weights).max(initial=1), 0
        self._known: dict[bytes, tuple[Array, Array, int]] = {}
        self._all_allowed = np.ones(len(self.memory.allowed), bool)

    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        """Loads or compiles its kernels now, so that the run's clock does not count it."""
        learner, trial = cls(setup), cls(setup)
        with install_listener("numba:compile", _Notice()):
            if trial.draws:
                loop.run(trial.memory, trial.rule, trial.model, *trial._by_state, 0)
            else:
                _ = trial._kernels
        return learner

    @abstractmethod
    def complete(self, rule: Rule) -> Rule:
        """The method's own rule."""

    @cached_property
    def model(self) -> Model:
        assert self.table is not None
        return Model.of(self.table, ~self.table.is_terminal if self.rule.exploring_starts else None)

    @cached_property
    def env(self) -> VectorEnv:
        return self.setup.make_env()

    def advance(self, now: int, steps: int) -> int:
        counters = self.memory.counters
        counters[names.NOW] = now
        while (left := now + steps - int(counters[names.NOW])) and not self.setup.team.is_stopping():
            if self.draws:
                loop.run(self.memory, self.rule, self.model, *self._by_state, min(left, STEPS_AT_ONCE))
            else:
                self._step_environment(left)
        self._updates += steps - left
        return steps - left

    def report(self) -> Report:
        counters, numbers = self.memory.counters, self.memory.numbers
        report, self._updates = Report(updates=self._updates), 0
        if not self.draws:
            report.episodes = self.env.take_episodes()
        elif ended := int(counters[names.ENDED]):  # too many to list
            report.counts["episodes"] = ended
            report.log("episode_return", float(numbers[names.SCORES]), ended)
            report.log("episode_length", int(counters[names.LENGTHS]), ended)
            counters[[names.ENDED, names.LENGTHS]] = numbers[names.SCORES] = 0
        state = self.agent_state()
        largest = float(state["values"].abs().max())
        if not largest <= DIVERGENCE * max(self._first_size, numbers[names.LARGEST_REWARD]):
            raise TrainingError(
                f"The weights are diverging: the largest is {largest:.3g} by step {counters[names.NOW]:,}. "
                "Lower algorithm.lr, though off-policy bootstrapping with features may diverge anyway."
            )
        report.log("largest_weight", largest)
        if self.rule.average_reward_lr:
            report.log("average_reward", float(numbers[names.AVERAGE_REWARD]))
        if self._truth is not None:
            self._agent.load_state_dict(state)
            values, chances, _ = self._agent.consider(self._truth.states, self._truth.states)
            self._truth.log(report, None if self.rule.average_reward_lr else values, chances)
        return report

    def agent_state(self) -> dict[str, Any]:
        memory, rule = self.memory, self.rule
        state: dict[str, Any] = {"values": memory.weights, "allowed": self.table and self.table.allowed}
        state["features"] = self.features.rows if isinstance(self.features, Matrix) else None
        if rule.fit == names.LEAST_SQUARES:
            # A little ridge settles features that have not been seen, or that repeat others.
            ridge = 1e-10 * max(abs(memory.matrix).max(), 1) * np.eye(len(memory.vector))
            state["values"] = np.linalg.solve(memory.matrix + ridge, memory.vector)[:, None]
        if rule.acting == names.FIXED:
            state["policy"] = memory.policy
        elif rule.acting == names.SOFTMAX:
            steps = (memory.counters[names.NOW] - memory.moved_at)[:, None]
            state["preferences"] = memory.preferences + rule.actor_lr * steps * memory.advantages
        return tensors(state)

    def load_agent_state(self, state: dict[str, Any]) -> None:
        if self.rule.fit == names.LEAST_SQUARES:
            raise UserError("least squares solves for its weights, and starts from none", "run.init_from")
        if state["values"].shape != self.memory.weights.shape:
            raise UserError(
                "has state values where action values are needed, or the reverse", "run.init_from"
            )
        self.memory.weights[:] = state["values"].numpy()
        self._first_size = abs(self.memory.weights).max(initial=1)
        self.memory.numbers[names.LARGEST_REWARD] = self._first_size
        if len(self.memory.preferences) and "preferences" in state:
            self.memory.preferences[:] = state["preferences"].numpy()

    def state_dict(self) -> dict[str, Any]:
        arrays, counters = self.memory._asdict(), self.memory.counters
        for key in ("indices", "amounts", "states", "actions", "rewards", "ratios", "is_first"):
            arrays[key] = arrays[key][: counters[names.TIME] + 1]
        state: dict[str, Any] = {
            "memory": tensors({key: it for key, it in arrays.items() if key not in FROM_THE_RECIPE})
        }
        if not self.draws and counters[names.AGE] >= 0:
            state |= self.env.save_episodes()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        for key, saved in state["memory"].items():
            getattr(self.memory, key)[: len(saved)] = saved.numpy()
        if "pickle" not in state or self.env.load_episodes(state):
            return []
        self.restart_episodes()
        return ["The episode under way starts anew: the simulator's state cannot be saved, or needs --trust."]

    def restart_episodes(self) -> None:
        self.memory.counters[names.AGE] = -1

    def close(self) -> None:
        if "env" in vars(self):
            self.env.close()

    def _step_environment(self, steps: int) -> None:
        memory, rule, env, counters = self.memory, self.rule, self.env, self.memory.counters
        if counters[names.AGE] < 0:
            seed = self.setup.seed(f"episodes after {counters[names.NOW]}")
            loop.begin(memory, rule, self._seen(env.restart(seed)))
        begin, learn = self._kernels
        actions, is_stopping = memory.actions, self.setup.team.is_stopping
        for _ in range(steps):
            slot = counters.item(names.TIME) % len(actions)
            step = env.step_arrays(actions[slot : slot + 1])
            if not math.isfinite(reward := float(step.reward.item())):
                raise TrainingError(f"The environment gave a reward that is {reward}.")
            terminated = bool(step.terminated.item())
            has_ended = bool(step.final) and (terminated or bool(step.truncated.item()))
            learn(memory, rule, reward, terminated, has_ended, self._seen(step.next_observation()))
            if has_ended:
                begin(memory, rule, self._seen(step.observation))
            if is_stopping():
                break

    def _seen(self, arrays: Arrays) -> loop.Seen:
        vectors = arrays["observation"]
        if (features := self._known.get(key := vectors.tobytes())) is None:
            if not math.isfinite(vectors.sum()):
                raise TrainingError("The environment gave an observation that is NaN or infinite.")
            states = self.states.number(vectors) if self.states else np.array([-1])
            indices, amounts = self.features(states if self.features.of_states else vectors)
            features = np.array(indices[0], np.int64), np.array(amounts[0], np.float64), int(states[0])
            size = len(key) + 16 * self.features.width + 400
            if self.features.of_states and len(self._known) * size < BYTES_OF_KNOWN_STATES:
                self._known[key] = features
        allowed = np.array(arrays["action_mask"][0], bool) if "action_mask" in arrays else self._all_allowed
        return (*features, allowed)

    @cached_property
    def _kernels(self) -> tuple[Any, Any]:
        """Typed once, since finding the types of the arguments takes longer than a step of the lake."""
        seen = np.zeros(0, np.int64), np.zeros(0), 0, self._all_allowed
        calls = (loop.begin, (seen,)), (loop.step, (0.0, True, True, seen))
        begin, step = (it.compile(tuple(map(typeof, (self.memory, self.rule, *rest)))) for it, rest in calls)
        return begin, step

    @cached_property
    def _by_state(self) -> tuple[int, Array, Array, Array]:
        assert self.table is not None
        return self.table.time_limit or 0, *self.features(np.arange(self.table.states)), self.table.allowed

    @cached_property
    def _agent(self) -> LinearAgent:
        return LinearAgent(self.setup)

    @cached_property
    def _truth(self) -> Truth | None:
        if self.table is None or not self.features.of_states:
            return None
        policy = self.memory.policy if self.rule.acting == names.FIXED else None
        # The best average reward is had by the best policy for a discount close enough to 1.
        truth = Truth(
            self.table, self.model, 0.999 if self.rule.average_reward_lr else self.rule.gamma, policy
        )
        return truth if truth.is_known else None

    def _make_memory(self, rule: Rule, actions: int) -> Memory:
        settings, size, width = self.settings, self.features.size, self.features.width
        columns = actions if self.has_action_values else 1
        length = 1 + (settings.longest_episode if rule.method == names.EPISODES else rule.n_step)
        stored = settings.replay_capacity if rule.fit == names.REPLAY else 0
        equations, actor = size * (rule.fit == names.LEAST_SQUARES), size * (rule.method == names.NATURAL)
        traced = size * columns * (rule.method == names.TRACES)
        if equations > MOST_EQUATIONS:
            raise UserError(
                f"takes up to {MOST_EQUATIONS:,} features, and there are {size:,}", "algorithm.fit"
            )
        if 16 * (width * (length + 2 * stored) + 2 * size * actions) > usable_memory():
            raise UserError(
                "with longest_episode and replay_capacity, these do not fit in memory", "algorithm.features"
            )
        if np.size(settings.initial_weights) not in (1, size):
            raise UserError(f"should be one number, or {size:,}", "algorithm.initial_weights")
        policy = behaviour = np.zeros((0, actions))
        if rule.acting == names.FIXED:
            where = self.states, actions, self.table
            policy = behaviour = read_policy(settings.policy, "algorithm.policy", *where)
            if settings.behaviour is not None:
                behaviour = read_policy(settings.behaviour, "algorithm.behaviour", *where)
            if ((policy > 0) & (behaviour == 0)).any():
                raise UserError("never takes an action that the policy does", "algorithm.behaviour")
        memory = Memory(
            random=generator(self.setup.seed("learning")),
            counters=np.zeros(8, np.int64),
            numbers=np.zeros(5),
            weights=np.zeros((size, columns)),
            visits=np.zeros((size * bool(rule.lr_power), columns)),
            policy=policy,
            behaviour=behaviour,
            allowed=np.ones(actions, bool),
            chances=np.zeros(actions),
            indices=np.zeros((length, width), np.int64),
            amounts=np.zeros((length, width)),
            states=np.zeros(length, np.int64),
            actions=np.zeros(length, np.int64),
            rewards=np.zeros(length),
            ratios=np.zeros(length),
            is_first=np.zeros(length, bool),
            seen=np.zeros((self.states.count if self.states and rule.first_visits else 0, columns), np.int64),
            traces=np.zeros(traced),
            live=np.zeros(traced, np.int64),
            matrix=np.zeros((equations, equations)),
            vector=np.zeros(equations),
            stored_indices=np.zeros((2 * stored, width), np.int64),
            stored_amounts=np.zeros((2 * stored, width)),
            stored_terms=np.zeros((stored, 3)),
            advantages=np.zeros((actor, actions)),
            preferences=np.zeros((actor, actions)),
            moved_at=np.zeros(actor, np.int64),
        )
        memory.weights[:] = np.reshape(settings.initial_weights, (-1, 1))
        memory.counters[names.AGE] = -1
        return memory
