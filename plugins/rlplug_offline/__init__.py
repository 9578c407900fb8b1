"""Learning from recorded play: `bc`, `iql`, `td3-bc` and `fitted-q`."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rlplug import (
    GRADIENT_METRICS,
    AlgorithmPlugin,
    Fraction,
    GradientSettings,
    Named,
    Settings,
    Task,
    as_table,
    hookimpl,
)
from rlplug_continuous import Td3Settings

RLPLUG_API = 1

METRICS = (*GRADIENT_METRICS, "loss_actor", "loss_critic", "loss_value", "value", "held_out_*")
HeldOut = Annotated[float, Field(ge=0, le=0.9)]


class OfflineSettings(GradientSettings):
    """A step of such a run is an update."""

    uses_data = "only"

    batch_size: PositiveInt = 256
    """Steps in one update."""
    held_out: HeldOut | None = None
    """The share of episodes that is kept back, to report the fit on. Default: 0.1 without an environment."""

    def may_change(self, key: str) -> bool:
        return key != "held_out" and super().may_change(key)


class BcSettings(OfflineSettings):
    agent_keys = ("normalize_rewards", "squashed_mean")

    max_grad_norm: NonNegativeFloat = 0
    squashed_mean: bool = True
    """For bounded continuous actions: the mean is a tanh, as in SAC, which can then start from it."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Vectors are normalised, and the learning rate falls."""
        return task.defaults(lr_schedule="inverse-root", lr_steps=2000) | {
            "algorithm.normalize_rewards": False
        }


class IqlSettings(BcSettings):
    has_critic = True

    lr: PositiveFloat = 3e-4
    expectile: Annotated[float, Field(ge=0.5, lt=1)] = 0.7
    """A state's value is this expectile of the values of the data's actions there."""
    sharpness: NonNegativeFloat = 3
    """An action is cloned with the weight exp(this x its advantage), up to 100."""
    target_rate: Fraction = 0.005
    """The share of the way that a target network moves toward its source, at each update."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised, with a sharpness that fits such rewards, and the rate falls."""
        defaults = task.defaults(raw_with=["sharpness"], lr=1e-3, lr_schedule="inverse-root", lr_steps=5000)
        is_scaled = task.given.get("algorithm.normalize_rewards", defaults["algorithm.normalize_rewards"])
        return defaults | ({"algorithm.sharpness": 100, "algorithm.target_rate": 0.02} if is_scaled else {})


class Td3BcSettings(OfflineSettings, Td3Settings):
    lr: PositiveFloat = 3e-4
    max_grad_norm: NonNegativeFloat = 0
    value_weight: NonNegativeFloat = 2.5
    """Weight of the critic's value, relative to its own size, beside the distance from the data's action."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised."""
        return task.defaults()


class FittedQSettings(Settings):
    uses_data = "first"

    regressor: Named = Field(
        default_factory=lambda: {
            "name": "sklearn.ensemble:ExtraTreesRegressor",
            "n_estimators": 20,
            "min_samples_leaf": 2,
        }
    )
    """Any scikit-learn regressor, as "sklearn.neighbors:KNeighborsRegressor" or a table with such a `name`
    and its arguments."""
    gamma: Fraction = 0.98
    """Discount per step."""
    tolerance: NonNegativeFloat = 1e-4
    """On data, it has converged once no target moves by more than this share of the largest reward."""
    held_out: HeldOut | None = None
    """The share of episodes that is kept back, to report the fit on. Default: 0.1 without an environment."""
    segment_steps: PositiveInt = 200
    """Without data: steps that each environment takes between two rounds of fitting."""
    iterations: PositiveInt = 40
    """Without data: fits in a round."""
    epsilon: Fraction = 0.3
    """Without data: the share of random actions after the first round, which has no others."""
    capacity: PositiveInt = 100_000
    """Without data: the latest steps that are kept."""

    def may_change(self, key: str) -> bool:
        return key not in ("regressor", "held_out")

    def named_code(self) -> list[str]:
        name = as_table(self.regressor)["name"]
        return [] if re.fullmatch(r"sklearn\.[a-z_]+:[A-Z]\w+", name) else [name]


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    network, every = (
        {"hidden": [128, 128], "activation": "relu"},
        ("discrete", "multi-discrete", "continuous"),
    )
    records: list[tuple[Any, ...]] = [
        ("bc", "Behaviour cloning", BcSettings, "bc:Bc", (*every, "mixed")),
        ("iql", "Implicit Q-learning, from data alone", IqlSettings, "iql:Iql", every),
        ("td3-bc", "TD3 that stays near the data's actions", Td3BcSettings, "td3_bc:Td3Bc", ("continuous",)),
    ]
    for name, summary, settings, implementation, actions in records:
        yield AlgorithmPlugin(
            name=name,
            summary=summary,
            settings=settings,
            implementation=f"rlplug_offline.{implementation}",
            metrics=METRICS,
            actions=actions,
            defaults={"network": network, "runner": {"name": "sync"}},
        )
    yield AlgorithmPlugin(
        name="fitted-q",
        summary="Fitted Q-iteration with a scikit-learn regressor, on data or on its own play",
        settings=FittedQSettings,
        implementation="rlplug_offline.fitted_q:FittedQ",
        metrics=("target_change", "value", "held_out_*"),
        actions=("discrete",),
        defaults={"env": {"num_envs": 32}, "runner": {"name": "sync"}},
    )
