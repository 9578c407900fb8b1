"""Actor-critic with experience replay (Wang et al., 2017)."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rlplug import GRADIENT_METRICS, AlgorithmPlugin, Fraction, GradientSettings, Task, hookimpl

RLPLUG_API = 1

METRICS = ("loss_objective", "loss_critic", "entropy", "value")


class AcerSettings(GradientSettings):
    has_critic = True
    agent_keys = ("normalize_rewards", "shared_trunk")

    segment_steps: PositiveInt = 20
    """Steps that each environment takes between two rounds of learning, and in a replayed sequence."""
    max_grad_norm: NonNegativeFloat = 10
    replay_ratio: Annotated[float, Field(ge=0, le=1000)] = 4
    """The mean of the Poisson number of replayed updates after each on-policy one."""
    sequences: PositiveInt | None = None
    """Sequences in a replayed update. Default: `env.num_envs`."""
    learning_starts: NonNegativeInt = 1000
    """Steps before the first update from the buffer."""
    truncation: PositiveFloat = 10
    """The largest importance weight in the policy gradient. What it cuts off goes to the bias correction."""
    trust_region: NonNegativeFloat = 1
    """The limit on each step's first-order change in KL divergence from the average policy; 0 for none."""
    average_decay: Fraction = 0.99
    """The share of the average policy's weights that an update keeps."""
    entropy_weight: NonNegativeFloat = 0.01
    """For discrete actions: weight of the entropy bonus."""
    value_weight: PositiveFloat = 0.25
    """Weight of the critic's squared error."""
    shared_trunk: bool | None = None
    """One network under both heads, rather than one each. Default: shared if there are images."""
    std: PositiveFloat = 0.3
    """For continuous actions: the policy's fixed deviation. An action's range counts as -1 to 1."""
    dueling_samples: Annotated[int, Field(gt=0, le=1000)] = 5
    """For continuous actions: actions drawn to centre the advantage."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised. Without images: ReLU, a falling learning rate and little
        entropy."""
        if task.spaces.has_images:
            return task.defaults(lr=7e-4)
        defaults = task.defaults(lr=2e-3, lr_schedule="inverse-root", entropy_weight=0.0005)
        return defaults | {"network.activation": "relu"}


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    yield AlgorithmPlugin(
        name="acer",
        summary="Actor-critic with experience replay, Retrace and a trust region",
        settings=AcerSettings,
        implementation="rlplug_acer.algorithm:Acer",
        metrics=(*GRADIENT_METRICS, *METRICS),
        actions=("discrete", "multi-discrete", "continuous"),
        trial={"algorithm.learning_starts": 200, "algorithm.lr": 0.01, "network.hidden": [16]},
        defaults={
            "env": {"num_envs": 8},
            "network": {},
            "buffer": {"name": "sequence"},
            "runner": {"name": "sync"},
        },
    )
