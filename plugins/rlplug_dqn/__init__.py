"""Deep Q-learning: one algorithm with independent switches, under four names with different defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rlplug import GRADIENT_METRICS, AlgorithmPlugin, Fraction, Task, Widths, hookimpl
from rlplug_buffers import ReplaySettings, Window

RLPLUG_API = 1

METRICS = ("loss", "epsilon", "temperature", "probe_q")
IN_REWARD_UNITS = ("reward_clip", "pop_art_rate", "value_min", "value_max", "exploration")

Epsilons = Fraction | Annotated[list[Fraction], Field(min_length=1)]


class DqnSettings(ReplaySettings):
    agent_keys = (
        *("normalize_rewards", "dueling", "stream_hidden", "shared_bias", "noise", "pop_art_rate"),
        *("atoms", "value_min", "value_max"),
    )

    segment_steps: PositiveInt = 4
    max_grad_norm: NonNegativeFloat = 10

    replay: bool = True
    """Learn from the buffer. Without it, learn once from each new segment, where targets also end."""
    target_period: NonNegativeInt = 500
    """Steps between copies to the target network; 0 for no target network."""
    double: bool = False
    """The online network picks the next action, and the target network values it."""
    loss: Literal["huber", "squared"] = "huber"
    """Penalty on an error. Not used with `atoms`."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the losses of a batch are combined."""
    reward_clip: NonNegativeFloat = 0
    """Learn from rewards clipped to plus or minus this; 0 for raw ones. Atari has `env.clip_rewards`."""
    pop_art_rate: Fraction = 0
    """Step size of Pop-Art's running mean and scale of the targets, such as 1e-3; 0 for no Pop-Art."""

    dueling: bool = False
    """Separate streams for the state's value and the actions' advantages."""
    stream_hidden: Widths = Field(default_factory=list)
    """Units in each layer that a stream has to itself, after the network."""
    trunk_gradient_scale: PositiveFloat = 1
    """Scales the gradient that reaches the network. The dueling paper has 0.707."""
    shared_bias: bool = False
    """One output bias for all actions, as in the tuned Double DQN. With `atoms`, that amounts to no bias."""
    noise: NonNegativeFloat = 0
    """Initial scale of noisy layers in the streams, such as 0.5; 0 for plain layers."""
    atoms: PositiveInt = 1
    """With more than 1, learn a distribution of returns over this many points."""
    value_min: float = -10
    """The lowest atom."""
    value_max: float = 10
    """The highest atom. Returns beyond the atoms are clipped to them."""

    exploration: Literal["epsilon-greedy", "boltzmann"] = "epsilon-greedy"
    """How actions are picked in training."""
    exploration_steps: NonNegativeInt = 20_000
    """Steps over which epsilon, or the temperature, falls to its end."""
    epsilon_start: Fraction = 1
    """Chance of a random action at the start."""
    epsilon_end: Epsilons = 0.05
    """That chance at the end. The entries of a list are dealt to the workers in turn."""
    temperature_start: PositiveFloat = 1
    """Boltzmann's temperature at the start."""
    temperature_end: PositiveFloat = 0.1
    """Boltzmann's temperature at the end."""
    evaluation_epsilon: Fraction = 0.05
    """Chance of a random action when a trained agent is not asked to be deterministic."""
    probe_period: PositiveInt = 5000
    """Steps between measurements of `probe_q`, the mean of the largest Q on a fixed set of early states."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised, targets are double and span 3 steps, errors are squared, and
        exploration takes a tenth of the budget. Without images: dueling streams on 128 x 128 units, a
        falling learning rate, and held random actions."""
        own: dict[str, Any] = {"n_step": 3, "loss": "squared"}
        own["double"] = task.given.get("algorithm.target_period") != 0
        own |= {"learning_starts": 0, "epsilon_start": 0.3} if "data.path" in task.given else {}
        own["exploration_steps"] = (task.steps or 150_000) // 10
        if wide := cls.for_many_environments(task):
            wide["algorithm.target_period"] = (500 if task.spaces.has_images else 60) * wide[
                "algorithm.steps_per_update"
            ]
        if task.spaces.has_images:
            return (
                task.defaults(raw_with=IN_REWARD_UNITS, lr=2.5e-4, batch_size=32, target_period=2000, **own)
                | wide
            )
        own |= {"dueling": True, "batch_size": 128, "target_period": 250, "longest_hold": 100}
        defaults = task.defaults(raw_with=IN_REWARD_UNITS, lr_schedule="inverse-root", **own)
        return defaults | {"network.hidden": [128, 128]} | wide

    def may_change(self, key: str) -> bool:
        # The period's count of copies, and schedules, would be rewound.
        schedules = ("target_period", "exploration_steps", "epsilon_start", "temperature_start")
        return key not in ("replay", "noise", "value_min", "value_max", *schedules) and super().may_change(
            key
        )

    @model_validator(mode="after")
    def _switches_fit(self) -> Self:
        if self.double and not self.target_period:
            raise ValueError("double needs a target network, and target_period is 0")
        if self.atoms > 1 and self.pop_art_rate:
            raise ValueError("pop_art_rate cannot rescale fixed atoms. Set it to 0, or atoms to 1")
        if self.value_min >= self.value_max:
            raise ValueError("value_min should be below value_max")
        return self


class RainbowSettings(DqnSettings):
    n_step: Window = 3
    double: bool = True
    dueling: bool = True
    stream_hidden: Widths = Field(default_factory=lambda: [64])
    noise: NonNegativeFloat = 0.5
    atoms: PositiveInt = 51
    value_min: float = -100.0
    value_max: float = 100.0
    epsilon_start: Fraction = 0.0
    epsilon_end: Epsilons = 0.0
    evaluation_epsilon: Fraction = 0.0

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """As for dqn, with atoms from -10 to 10 in the units of normalised rewards. Without images, random
        actions add to the noisy layers at first."""
        defaults = super().suited_defaults(task) | {"algorithm.double": True}
        if defaults["algorithm.normalize_rewards"] and "algorithm.normalize_rewards" not in task.given:
            defaults |= {"algorithm.value_min": -10, "algorithm.value_max": 10}
        if not task.spaces.has_images:
            own = {
                "epsilon_start": 1,
                "lr": 2e-3,
                "batch_size": 64,
                "steps_per_update": 8,
                "target_period": 500,
            }
            defaults |= {f"algorithm.{key}": it for key, it in own.items()} | {"algorithm.stream_hidden": []}
        if wide := cls.for_many_environments(task):
            defaults |= wide | {"algorithm.target_period": 60 * wide["algorithm.steps_per_update"]}
        return defaults


class AsyncQSettings(DqnSettings):
    uses_data = "never"

    replay: bool = False
    segment_steps: PositiveInt = 5
    n_step: Window = 5
    target_period: NonNegativeInt = 2000
    exploration_steps: NonNegativeInt = 100_000
    # In the shares of Mnih et al. (2016): 0.4, 0.3 and 0.3.
    epsilon_end: Epsilons = Field(default_factory=lambda: [0.1, 0.01, 0.5] * 3 + [0.1])

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised, and errors are squared."""
        return task.defaults(raw_with=IN_REWARD_UNITS, loss="squared")


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    sync, uniform = {"runner": {"name": "sync"}}, {"buffer": {"name": "uniform"}}
    variants: list[tuple[str, str, type[DqnSettings], dict[str, Any]]] = [
        ("dqn", "Deep Q-learning, with its improvements as switches", DqnSettings, sync | uniform),
        (
            "rainbow",
            "DQN with six improvements at once",
            RainbowSettings,
            sync | {"buffer": {"name": "prioritized"}},
        ),
        (
            "async-q",
            "Asynchronous 1-step and n-step Q-learning",
            AsyncQSettings,
            {"runner": {"name": "hogwild"}, "env": {"num_envs": 8}},
        ),
        (
            "gorila",
            "DQN on many actor-learners and parameter servers",
            DqnSettings,
            uniform | {"runner": {"name": "ray", "shards": 2, "outlier_deviations": 5}},
        ),
    ]
    for name, summary, settings, defaults in variants:
        yield AlgorithmPlugin(
            name=name,
            summary=summary,
            settings=settings,
            implementation="rlplug_dqn.algorithm:Dqn",
            metrics=(*GRADIENT_METRICS, *METRICS),
            actions=("discrete", "multi-discrete"),
            defaults={"network": {"activation": "relu"}, **defaults},
            trial={
                "algorithm": {"learning_starts": 100, "target_period": 100, "value_min": -5, "value_max": 5},
                "algorithm.lr": 0.003,
            },
        )
