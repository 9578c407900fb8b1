"""Dynamic programming, Monte Carlo and temporal-difference methods, on tables and linear features."""

from collections.abc import Iterator
from typing import Any

from rlplug import AlgorithmPlugin, EnvironmentPlugin, hookimpl
from rlplug_classical import settings

RLPLUG_API = 1

LEARNS: dict[str, Any] = {"runner": {"name": "sync"}, "trainer": {"accelerator": "cpu"}}
# The last estimate is the best one, whatever an evaluation's luck.
PREDICTS = LEARNS | {"evaluation": {"period": 0, "deterministic": False}}
PLANS = LEARNS | {"evaluation": {"period": 0}, "run": {"steps": 1_000_000, "log_period": 1}}
PLANNED = ("bellman_residual", "start_value", "value_error_bound", "policy_loss_bound", "states_changed")
LEARNED = ("largest_weight", "average_reward", "value_error", "optimal_actions")


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    for name, table, implementation, defaults, summary in (
        (
            "policy-evaluation",
            settings.PolicyEvaluationSettings,
            "planning:PolicyEvaluation",
            PLANS | PREDICTS,
            "The values of a policy, from a model",
        ),
        (
            "value-iteration",
            settings.ValueIterationSettings,
            "planning:ValueIteration",
            PLANS,
            "The optimal values, from a model",
        ),
        (
            "policy-iteration",
            settings.PolicyIterationSettings,
            "planning:PolicyIteration",
            PLANS,
            "Evaluates and improves a policy, from a model",
        ),
        (
            "monte-carlo",
            settings.MonteCarloSettings,
            "learning.methods:MonteCarlo",
            LEARNS | {"evaluation": {"period": 0}},
            "Prediction and control from whole returns",
        ),
        (
            "td",
            settings.TdSettings,
            "learning.methods:Td",
            PREDICTS,
            "Temporal-difference prediction, and LSTD",
        ),
        (
            "sarsa",
            settings.SarsaSettings,
            "learning.methods:Sarsa",
            LEARNS,
            "On-policy temporal-difference control",
        ),
        (
            "q-learning",
            settings.QLearningSettings,
            "learning.methods:QLearning",
            LEARNS,
            "Off-policy temporal-difference control",
        ),
        (
            "natural-actor-critic",
            settings.NaturalActorCriticSettings,
            "learning.methods:NaturalActorCritic",
            LEARNS,
            "Incremental natural policy gradient",
        ),
    ):
        yield AlgorithmPlugin(
            name=name,
            summary=summary,
            settings=table,
            implementation=f"rlplug_classical.{implementation}",
            actions=("discrete",),
            defaults=defaults,
            libraries=("numba",),
            metrics=PLANNED if implementation.startswith("planning") else LEARNED,
            trial={"algorithm.use_model": False} if "use_model" in table.model_fields else {},
        )


def _is_table(env_id: str) -> int:
    return 10 if env_id.lower().startswith("mdp/") or env_id.lower().endswith(".csv") else 0


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield EnvironmentPlugin(
        name="mdp",
        summary="Textbook decision processes, and your own from a CSV file",
        settings=settings.MdpSettings,
        implementation="rlplug_classical.mdps.environment:MdpSource",
        suits=_is_table,
        metrics=(),
        trial={"env.id": "mdp/gambler"},
    )
