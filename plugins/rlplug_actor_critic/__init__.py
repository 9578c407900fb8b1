"""Advantage actor-critic (Mnih et al., 2016): one loss, as `a3c` on Hogwild workers and `a2c` in lockstep."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from rlplug import AlgorithmPlugin, Fraction, GradientSettings, hookimpl


class ActorCriticSettings(GradientSettings):
    gae_lambda: Fraction = 1.0
    """Lambda of the advantage estimate; 1 gives the paper's n-step returns."""
    entropy_weight: NonNegativeFloat = 0.01
    """Weight of the entropy bonus."""
    value_weight: Annotated[float, Field(gt=0)] = 0.5
    """Weight of the critic's squared error."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the losses of a segment's steps are combined. The paper sums them."""
    shared_trunk: bool | None = None
    """One network under both heads, rather than one each. Default: shared if there are images."""
    variance: Literal["parameter", "softplus"] = "parameter"
    """For continuous actions: learned but the same in every state, or an output as in the paper."""


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    for name, runner, summary in (
        ("a3c", "hogwild", "Asynchronous advantage actor-critic"),
        ("a2c", "sync", "Synchronous advantage actor-critic"),
    ):
        yield AlgorithmPlugin(
            name=name,
            summary=summary,
            settings=ActorCriticSettings,
            implementation="rlplug_actor_critic.algorithm:ActorCritic",
            actions=("discrete", "multi-discrete", "continuous"),
            defaults={"env": {"num_envs": 8}, "network": {}, "runner": {"name": runner}},
        )
