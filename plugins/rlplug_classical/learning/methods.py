"""Each method is a choice of rule."""

from typing import Any

from rlplug import Setup
from rlplug_classical.learning import memory as names
from rlplug_classical.learning.learner import Experience
from rlplug_classical.learning.memory import Rule

FITS = {"incremental": names.INCREMENTAL, "least-squares": names.LEAST_SQUARES, "replay": names.REPLAY}
TRACES = {"replacing": names.REPLACING, "true-online": names.DUTCH}


def exploring(rule: Rule, setup: Setup) -> Rule:
    settings = setup.settings
    steps = settings.exploration_steps
    rule = rule._replace(level_steps=(setup.recipe.run.horizon or 200_000) // 2 if steps is None else steps)
    if settings.exploration == "boltzmann":
        levels = {"level_start": settings.temperature_start, "level_end": settings.temperature_end}
        return rule._replace(acting=names.BOLTZMANN, **levels)
    return rule._replace(
        acting=names.EPSILON_GREEDY, level_start=settings.epsilon_start, level_end=settings.epsilon_end
    )


def predicting(rule: Rule, settings: Any) -> Rule:
    return rule._replace(
        fit=FITS[settings.fit], replays=settings.replays, off_policy=settings.behaviour is not None
    )


def looking_ahead(rule: Rule, settings: Any) -> Rule:
    method = (
        names.EPISODES if settings.view == "forward" else names.TRACES if settings.td_lambda else names.N_STEP
    )
    trace = TRACES.get(settings.view, names.ACCUMULATING)
    return rule._replace(method=method, n_step=settings.n_step, td_lambda=settings.td_lambda, trace=trace)


class Td(Experience):
    has_action_values = improves_policy = False
    headline = "value_error"

    def complete(self, rule: Rule) -> Rule:
        return predicting(looking_ahead(rule, self.settings), self.settings)


class Sarsa(Experience):
    def complete(self, rule: Rule) -> Rule:
        return exploring(looking_ahead(rule, self.settings), self.setup)


class QLearning(Experience):
    def complete(self, rule: Rule) -> Rule:
        rule = exploring(rule._replace(bootstrap=names.BEST), self.setup)
        td_lambda = self.settings.td_lambda
        return rule._replace(method=names.TRACES, td_lambda=td_lambda, off_policy=True) if td_lambda else rule


class MonteCarlo(Experience):
    def complete(self, rule: Rule) -> Rule:
        settings = self.settings
        self.has_action_values = settings.task != "state-values"
        if settings.task == "control":
            bootstrap = names.BEST if settings.off_policy else names.SAMPLED
            rule = exploring(rule._replace(off_policy=settings.off_policy, bootstrap=bootstrap), self.setup)
        else:
            bootstrap = (
                names.EXPECTED
                if self.has_action_values and self.setup.spaces.action_counts[0] > 1
                else names.SAMPLED
            )
            rule = predicting(rule._replace(bootstrap=bootstrap), settings)
        return rule._replace(
            method=names.EPISODES,
            td_lambda=1.0,
            weighted=rule.off_policy and settings.importance == "weighted",
            first_visits=settings.visits == "first" and self.states is not None,
            exploring_starts=settings.exploring_starts,
        )


class NaturalActorCritic(Experience):
    has_action_values = False

    def complete(self, rule: Rule) -> Rule:
        settings = self.settings
        return rule._replace(
            method=names.NATURAL,
            acting=names.SOFTMAX,
            gamma=1.0 if settings.average_reward_lr else rule.gamma,
            advantage_lr=settings.advantage_lr,
            actor_lr=settings.actor_lr,
            average_reward_lr=settings.average_reward_lr,
        )
