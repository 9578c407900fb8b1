from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlplug import EnvironmentSettings, Fraction, Settings

Policy = str | list[NonNegativeFloat]
LrSchedule = Literal["constant", "robbins-monro"]


class MdpSettings(EnvironmentSettings):
    id: str
    """A textbook task such as "mdp/gambler", or a CSV file of transitions."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of a textbook task."""
    start: str | int | list[str | int] | None = None
    """The states in which an episode may begin. Default: the task's own, or a file's first."""
    max_episode_steps: PositiveInt = 1000
    """The time limit."""


class ClassicalSettings(Settings):
    gamma: Fraction = 0.99
    """Discount per step."""

    def may_change(self, key: str) -> bool:
        return key in ("tolerance", "lr")


class PlanningSettings(ClassicalSettings):
    tolerance: PositiveFloat = 1e-10
    """The run ends once the Bellman residual is below this, times the largest value if that is above 1."""


class PolicyEvaluationSettings(PlanningSettings):
    policy: Policy = "uniform"
    """"uniform", a CSV file like a run's policy.csv, or the actions' probabilities in every state."""
    method: Literal["iterative", "direct"] = "iterative"
    """Repeat the Bellman backup, or solve the linear system."""


class ValueIterationSettings(PlanningSettings):
    values: Literal["state", "action"] = "state"
    """Iterate on V or on Q."""


class PolicyIterationSettings(PolicyEvaluationSettings):
    policy: Policy = "uniform"
    """The first policy: "uniform", a CSV file like a run's policy.csv, or the actions' probabilities."""
    method: Literal["iterative", "direct"] = "direct"
    """How each policy is evaluated."""


class LearningSettings(ClassicalSettings):
    lr: PositiveFloat = 0.1
    """Step size. With tile coding or Fourier features it is shared out over the active features."""
    lr_schedule: LrSchedule = "constant"
    """With "robbins-monro" the step size is `lr` over the visits so far, to the power `lr_power`."""
    lr_power: Annotated[float, Field(gt=0.5, le=1)] = 0.7
    """See `lr_schedule`."""
    features: str = "auto"
    """"table", "tiles", "fourier", "environment", a CSV file with a row for each state, or
    "my_module:function". "auto" is a table for discrete observations, and otherwise tiles."""
    tilings: Annotated[int, Field(ge=1, le=256)] = 8
    """Overlapping grids in tile coding."""
    tiles: PositiveInt = 8
    """Tiles of each grid along each dimension."""
    fourier_order: PositiveInt = 3
    """The highest frequency along each dimension."""
    bounds: list[tuple[float, float]] | None = None
    """The lowest and highest value of each dimension, for tiles and Fourier. Default: the space's."""
    initial_weights: float | list[float] = 0
    """One value for all weights, or one for each feature."""
    use_model: bool = True
    """Draw steps from the environment's transition table, if it has one. Stepping it is far slower."""

    def named_code(self) -> list[str]:
        return [self.features] if ":" in self.features and not self.features.lower().endswith(".csv") else []


class ExplorationSettings(LearningSettings):
    exploration: Literal["epsilon-greedy", "boltzmann"] = "epsilon-greedy"
    """How actions are picked in training."""
    exploration_steps: NonNegativeInt | None = None
    """Steps over which epsilon, or the temperature, falls. Default: half of `run.horizon`, or 100,000."""
    epsilon_start: Fraction = 1
    """Chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """That chance at the end."""
    temperature_start: PositiveFloat = 1
    """Boltzmann's temperature at the start."""
    temperature_end: PositiveFloat = 0.1
    """Boltzmann's temperature at the end."""


class PredictionSettings(LearningSettings):
    policy: Policy = "uniform"
    """What to evaluate: "uniform", a CSV file like a run's policy.csv, or the actions' probabilities."""
    behaviour: Policy | None = None
    """Another policy to act with, which importance ratios correct for."""
    fit: Literal["incremental", "least-squares", "replay"] = "incremental"
    """For state values: one step for each target, the exact fit of all so far, or steps on stored ones."""
    replays: PositiveInt = 10
    """With "replay": stored targets that are learned from for each new one."""
    replay_capacity: PositiveInt = 100_000
    """With "replay": targets that are kept."""


class TraceSettings(LearningSettings):
    n_step: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Rewards in a target before it bootstraps."""
    td_lambda: Fraction = 0
    """Lambda of the return; 0 for none."""
    view: Literal["backward", "replacing", "true-online", "forward"] = "backward"
    """For `td_lambda`: accumulating, replacing or Dutch traces, or lambda-returns after each episode."""
    longest_episode: PositiveInt = 10_000
    """The forward view learns, and bootstraps, after this many steps of an episode that goes on."""

    @model_validator(mode="after")
    def _has_one_kind_of_return(self) -> Self:
        if self.n_step > 1 and (self.td_lambda or self.view != "backward"):
            raise ValueError("n_step does not combine with td_lambda or view")
        return self


class TdSettings(TraceSettings, PredictionSettings):
    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.behaviour is not None and (self.n_step > 1 or self.view != "backward"):
            raise ValueError('behaviour needs n_step = 1 and view = "backward"')
        if self.fit != "incremental" and self.view in ("replacing", "true-online"):
            raise ValueError(f'view = "{self.view}" needs fit = "incremental"')
        if self.fit == "replay" and self.td_lambda and self.view != "forward":
            raise ValueError('traces cannot be replayed. Set view = "forward"')
        return self


class SarsaSettings(TraceSettings, ExplorationSettings):
    pass


class QLearningSettings(ExplorationSettings):
    td_lambda: Fraction = 0
    """Lambda of Watkins's traces, which an exploring action cuts; 0 for none."""


class MonteCarloSettings(ExplorationSettings, PredictionSettings):
    lr: PositiveFloat = 1
    lr_schedule: LrSchedule = "robbins-monro"
    lr_power: Annotated[float, Field(gt=0.5, le=1)] = 1
    task: Literal["control", "state-values", "action-values"] = "control"
    """Find a good policy, or the values of `policy`."""
    visits: Literal["first", "every"] = "first"
    """Which visits to a state, or to a state and action, in an episode are learned from."""
    off_policy: bool = False
    """For control: learn the greedy policy's values, rather than those of the one that explores."""
    importance: Literal["weighted", "ordinary"] = "weighted"
    """With `off_policy` or `behaviour`: divide by the sum of the importance ratios, or by their number."""
    exploring_starts: bool = False
    """Begin each episode with a random action and, where there is a model, in a random state."""
    longest_episode: PositiveInt = 10_000
    """It learns, and bootstraps, after this many steps of an episode that goes on."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        is_control = self.task == "control"
        if is_control and (self.behaviour is not None or self.policy != "uniform"):
            raise ValueError('policy and behaviour are for task = "state-values" or "action-values"')
        if self.off_policy and not is_control:
            raise ValueError("off_policy is for control. To evaluate a policy off it, set behaviour")
        if self.task != "state-values" and self.fit != "incremental":
            raise ValueError('fit is for task = "state-values"')
        if self.task == "state-values" and self.exploring_starts:
            raise ValueError("exploring_starts would value another policy. Learn action values")
        is_weighted = (self.off_policy or self.behaviour is not None) and self.importance == "weighted"
        if (
            is_weighted
            and self.fit == "incremental"
            and (self.lr_schedule, self.lr_power) != ("robbins-monro", 1)
        ):
            raise ValueError(
                'importance = "weighted" is an average: it needs "robbins-monro" and lr_power = 1'
            )
        return self


class NaturalActorCriticSettings(LearningSettings):
    advantage_lr: PositiveFloat = 0.02
    """Step size of the advantage's weights, which are the natural gradient."""
    actor_lr: PositiveFloat = 0.001
    """Step size of the policy along it. It should be the slowest of the three."""
    average_reward_lr: Fraction = 0
    """Above 0, it maximises the average reward as Bhatnagar et al. do, and ignores `gamma`."""
