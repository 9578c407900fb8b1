"""Fitted Q-iteration (Ernst et al., 2005): regress on Bellman targets, and repeat."""

from typing import Any

import numpy as np

from rlplug import Agent, Algorithm, Array, Learner, Report, Setup, UserError
from rlplug_offline.held_out import checked_experience, split
from rlplug_offline.regressors import RegressorAgent

LONGEST_HOLD = 100
Steps = dict[Any, Array]


class FittedQ(Algorithm):
    headline, longest_log_period = "value", 10

    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        return (OnData if setup.recipe.data else OnOwnPlay)(setup)

    @classmethod
    def make_agent(cls, setup: Setup) -> Agent:
        return RegressorAgent(setup)

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        if setup.recipe.learners > 1:
            raise UserError(
                "fitted-q has one learner. For more cores, give its regressor n_jobs.", "runner.name"
            )
        RegressorAgent(setup).make_model(0)
        if setup.recipe.data:
            checked_experience(setup, needs_rewards=True)
        return None


class Fitting(Learner):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings, self.agent, self._report = (
            setup,
            setup.settings,
            RegressorAgent(setup),
            Report(),
        )

    def targets(self, steps: Steps) -> Array:
        later = self.agent.value_batch({key: steps["next", key] for key in self.setup.spaces.fields})
        return (
            steps["next", "reward"][:, 0] + self.settings.gamma * ~steps["next", "terminated"][:, 0] * later
        )

    def iterate(self, steps: Steps) -> Array:
        targets = self.targets(steps)
        self.agent.fit(steps["observation"], steps["action"], targets, self.setup.seed("regressor"))
        self._report.updates += 1
        self._report.log("value", targets.mean())
        return targets

    def report(self) -> Report:
        report, self._report = self._report, Report(finished=self._report.finished)
        return report

    def agent_state(self) -> dict[str, Any]:
        return self.agent.state_dict()

    def load_agent_state(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state)


class OnData(Fitting):
    """A step is an iteration."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        experience = setup.experience()
        self._steps, self._held_out = map(experience.columns, split(setup, experience))
        self._targets = np.zeros(len(self._steps["action"]))
        self.agent.standardise_by(self._steps["observation"])

    def advance(self, now: int, steps: int) -> int:
        taken, unit = 0, abs(self._steps["next", "reward"]).max()
        while taken < steps and not self._report.finished and not self.setup.team.is_stopping():
            before, self._targets, taken = self._targets, self.iterate(self._steps), taken + 1
            self._report.log("target_change", change := abs(self._targets - before).max())
            self._report.finished = bool(change <= self.settings.tolerance * unit)
        if len(actions := self._held_out["action"]):
            values = self.agent.action_values_batch(
                {key: self._held_out[key] for key in self.setup.spaces.fields}
            )
            errors = values[np.arange(len(actions)), actions] - self.targets(self._held_out)
            self._report.log("held_out_agreement", (values.argmax(1) == actions).mean())
            if len(errors := errors[np.isfinite(errors)]):
                self._report.log("held_out_bellman_error", np.sqrt(np.square(errors).mean()))
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {"agent": self.agent_state(), "targets": self._targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self._targets = state["targets"] if state["targets"].shape == self._targets.shape else self._targets


class OnOwnPlay(Fitting):
    """Each round plays on, with random actions that are held for a while, and then fits."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.env, self._steps = setup.make_env(), Steps()
        self._seen: Any = None

    def advance(self, now: int, steps: int) -> int:
        settings, taken = self.settings, 0
        while taken < steps and not self.setup.team.is_stopping():
            played = [self._steps] * bool(self._steps) + self._play(now + taken)
            self._steps = {
                key: np.concatenate([it[key] for it in played])[-settings.capacity :] for key in played[0]
            }
            if all(it is None for it in self.agent.models):
                self.agent.standardise_by(self._steps["observation"])
            for _ in range(settings.iterations):
                self.iterate(self._steps)
                self.setup.team.is_stopping()  # shows that it has not hung
            taken += settings.segment_steps * self.env.num_envs
        self._report.episodes += self.env.take_episodes()
        return taken

    def _play(self, now: int) -> list[Steps]:
        env, layout, played = self.env, self.setup.spaces.actions, []
        count, share = env.num_envs, self.settings.epsilon if self._steps else 1
        seen = self._seen or env.restart(self.setup.seed(f"episodes after {now}"))
        held, left, mean_hold = (
            layout.first(count),
            np.zeros(count),
            sum(1 / n for n in range(1, LONGEST_HOLD + 1)),
        )
        for _ in range(self.settings.segment_steps):
            seen = {key: it.copy() for key, it in seen.items()}
            mask, drawn = seen.get("action_mask"), layout.draw(count, seen.get("action_mask"))
            begins = (left < 1) & (np.random.random(count) < share / (share + mean_hold * (1 - share)))
            left = np.where(begins, 1 / np.random.random(count).clip(1 / LONGEST_HOLD), left)
            held = np.where(begins | (False if mask is None else ~mask[np.arange(count), held]), drawn, held)
            actions = (
                held if share == 1 else np.where(left >= 1, held, self.agent.act_batch(seen, begins, True))
            )
            step = env.step_arrays(actions)
            outcome = {"reward": step.reward[:, None], "terminated": step.terminated[:, None]}
            after = {("next", key): it.copy() for key, it in (step.next_observation() | outcome).items()}
            played.append(Steps(seen, action=actions) | after)
            seen, left = step.observation, np.where(step.terminated | step.truncated, 0, left - 1)
        self._seen = {key: it.copy() for key, it in seen.items()}
        return played

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent_state(),
            "steps": self._steps,
            "seen": self._seen,
            "env": self.env.save_episodes(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.agent.load_state_dict(state["agent"])
        self._steps, is_restored = (
            state["steps"],
            state["seen"] is None or self.env.load_episodes(state["env"]),
        )
        self._seen = state["seen"] if is_restored else None
        return [] if is_restored else ["The episodes under way start anew."]

    def restart_episodes(self) -> None:
        self._seen = None

    def close(self) -> None:
        self.env.close()
