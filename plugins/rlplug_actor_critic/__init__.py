"""On-policy methods on one actor and one critic: `a3c` and `a2c`, `ppo` and `reinforce`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rlplug import GRADIENT_METRICS, AlgorithmPlugin, Fraction, GradientSettings, hookimpl

RLPLUG_API = 1

METRICS = (
    "loss_objective",
    "loss_critic",
    "loss_entropy",
    "entropy",
    "value",
    "explained_variance",
    "kl_approx",
    "clip_fraction",
)


class PolicySettings(GradientSettings):
    value_weight: PositiveFloat = 0.5
    """Weight of the critic's squared error."""
    shared_trunk: bool | None = None
    """One network under both heads, rather than one each. Default: shared if there are images."""
    variance: Literal["parameter", "softplus"] = "parameter"
    """For continuous actions: learned but the same in every state, or an output as in A3C's paper."""
    initial_std: PositiveFloat = 1
    """With `variance = "parameter"`: the first deviation of an action, whose range counts as -1 to 1."""

    def may_change(self, key: str) -> bool:
        return key != "initial_std" and super().may_change(key)


class ActorCriticSettings(PolicySettings):
    gae_lambda: Fraction = 1.0
    """Lambda of the advantage estimate; 1 gives n-step returns."""
    entropy_weight: NonNegativeFloat = 0.01
    """Weight of the entropy bonus."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the losses of a batch's steps are combined. A3C's paper sums them."""


class PpoSettings(ActorCriticSettings):
    segment_steps: PositiveInt = 128
    lr: PositiveFloat = 3e-4
    optimizer_eps: PositiveFloat = 1e-5
    gae_lambda: Fraction = 0.95
    entropy_weight: NonNegativeFloat = 0
    epochs: Annotated[int, Field(gt=0, le=10_000)] = 10
    """Passes over each segment."""
    batch_size: PositiveInt = 256
    """Steps in one update, at most. A segment is split into minibatches of nearly equal size."""
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """How far from 1 the ratio of the new to the old probability may go before it earns nothing more."""
    clip_schedule: Literal["constant", "linear"] = "constant"
    """With "linear", `clip` falls to 0 at `run.horizon`."""
    value_clip: NonNegativeFloat = 0
    """The same for the change in a value; 0 for no limit."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""
    max_kl: NonNegativeFloat = 0
    """Leave a segment once a minibatch's KL divergence from the old policy is above this; 0 for never."""
    sequence_steps: PositiveInt = 16
    """With an LSTM: steps that gradients flow back through, rounded down to a divisor of `segment_steps`."""


class ReinforceSettings(PolicySettings):
    segment_steps: PositiveInt = 16
    """An update learns from the episodes that begin within this many steps, and waits for their ends."""
    lr: PositiveFloat = 5e-3
    max_grad_norm: NonNegativeFloat = 0
    baseline: bool = True
    """Subtract a learned value from each return."""
    longest_episode: PositiveInt = 2000
    """An episode is cut after about this many steps, so that an update always comes."""

    def may_change(self, key: str) -> bool:
        return key != "segment_steps" and super().may_change(key)  # a saved round has the old length


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    for name, runner, settings, implementation, summary in (
        (
            "a3c",
            "hogwild",
            ActorCriticSettings,
            "algorithm:ActorCritic",
            "Asynchronous advantage actor-critic",
        ),
        ("a2c", "sync", ActorCriticSettings, "algorithm:ActorCritic", "Synchronous advantage actor-critic"),
        ("ppo", "sync", PpoSettings, "ppo:Ppo", "Proximal policy optimisation"),
        ("reinforce", "sync", ReinforceSettings, "reinforce:Reinforce", "Monte Carlo policy gradient"),
    ):
        yield AlgorithmPlugin(
            name=name,
            summary=summary,
            settings=settings,
            implementation=f"rlplug_actor_critic.{implementation}",
            metrics=(*GRADIENT_METRICS, *METRICS),
            actions=("discrete", "multi-discrete", "continuous"),
            defaults={"env": {"num_envs": 8}, "network": {}, "runner": {"name": runner}},
            trial={
                "algorithm": {"lr": 0.01, "segment_steps": 8, "initial_std": 0.4},
                "network.hidden": [16],
            },
        )
