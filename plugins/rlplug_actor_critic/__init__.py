"""On-policy methods on one actor and one critic: `a3c` and `a2c`, `ppo` and `reinforce`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rlplug import GRADIENT_METRICS, AlgorithmPlugin, Fraction, GradientSettings, Task, hookimpl

RLPLUG_API = 1

METRICS = (
    "loss_objective",
    "loss_critic",
    "loss_entropy",
    "loss_bounds",
    "entropy",
    "value",
    "explained_variance",
    "kl_approx",
    "clip_fraction",
)


def _for_vectors(task: Task, **algorithm: Any) -> dict[str, Any]:
    if task.is_continuous:
        algorithm |= {"bounds_weight": 0.1, "longest_hold": 100}
    elif task.spaces.action_kind == "mixed":
        algorithm |= {"bounds_weight": 0.1}
    if task.is_wide:
        algorithm |= {"lr_steps": 2500 * task.num_envs, "exploration_steps": 100 * task.num_envs}
    if task.is_cloned:
        algorithm |= {"lr": algorithm["lr"] / 10, "longest_hold": 1, "entropy_weight": 0}
        algorithm |= {"policy_starts": max(10_000, 50 * task.num_envs), "least_std": 0.05}
    network = {"network.activation": "relu"} | ({"network.hidden": [128, 128]} if task.is_large else {})
    return task.defaults(lr_schedule="inverse-root", **algorithm) | network


def _steps_of_each(task: Task) -> int:
    """For many environments: 8, 16 or 32, whichever leaves the budget about 40 segments."""
    steps = 32 if task.steps is None else task.steps // (40 * task.num_envs)
    return 1 << min(max(steps, 8), 32).bit_length() - 1


class PolicySettings(GradientSettings):
    agent_keys = ("normalize_rewards", "shared_trunk", "variance", "squashed_mean")
    has_critic = True

    value_weight: PositiveFloat = 0.5
    """Weight of the critic's squared error."""
    shared_trunk: bool | None = None
    """One network under both heads, rather than one each. Default: shared if there are images."""
    variance: Literal["parameter", "softplus"] = "parameter"
    """For continuous actions: learned but the same in every state, or an output as in A3C's paper."""
    initial_std: PositiveFloat = 1
    """With `variance = "parameter"`: the first deviation of an action, whose range counts as -1 to 1."""
    squashed_mean: bool = False
    """For bounded continuous actions: the mean is a tanh, as a cloned policy's is."""
    least_std: NonNegativeFloat = 0
    """With `run.init_from`: a deviation that has fallen below this starts from it."""
    policy_starts: NonNegativeInt = 0
    """Steps in which only the critic learns, so that its first guesses do not spoil a good policy."""
    bounds_weight: NonNegativeFloat = 0
    """Weight of a penalty on a mean beyond the action's bounds, where all its samples are clipped alike."""
    longest_hold: Annotated[int, Field(ge=1, le=10_000)] = 1
    """At first, the noise that samples actions is held for n steps with a chance of about 1 / n^2, up to
    this many."""
    exploration_steps: NonNegativeInt = 10_000
    """Steps over which the share of such held noise falls to 0."""

    def may_change(self, key: str) -> bool:
        return key not in ("initial_std", "longest_hold", "exploration_steps") and super().may_change(key)


class ActorCriticSettings(PolicySettings):
    gae_lambda: Fraction = 1.0
    """Lambda of the advantage estimate; 1 gives n-step returns."""
    entropy_weight: NonNegativeFloat = 0.01
    """Weight of the entropy bonus."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the losses of a batch's steps are combined. A3C's paper sums them."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised. Without images: ReLU, a falling learning rate, segments of 16
        steps and little entropy; for continuous actions, held noise and a penalty beyond the bounds."""
        if task.spaces.has_images:
            return task.defaults(lr=7e-4)
        defaults = partial(_for_vectors, task, gae_lambda=0.9, entropy_weight=0.0005)
        if task.is_wide:  # few updates, which have to be large
            return defaults(lr=1e-2, segment_steps=8) | {"network.activation": "tanh"}
        return defaults(lr=3e-3, segment_steps=16)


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
    """With a memory: steps that gradients flow back through, rounded down to a divisor of `segment_steps`."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised. With images: 4 epochs and an entropy bonus. Without: a falling
        learning rate, and small segments for a budget under 400,000 steps; for continuous actions, held
        noise, a penalty beyond the bounds, and ReLU under such a budget. From 64 environments on, segments
        are short and have up to 32 minibatches."""
        steps = _steps_of_each(task)
        wide: Any = {"segment_steps": steps, "batch_size": max(steps * task.num_envs // 32, 256), "epochs": 5}
        if task.spaces.has_images:
            return task.defaults(**(wide if task.is_wide else {}) | {"epochs": 4}, entropy_weight=0.01)
        defaults = partial(_for_vectors, task, gae_lambda=0.92, entropy_weight=0.003)
        if task.is_wide:
            return defaults(lr=2e-3, **wide) | {
                "network.activation": "relu" if task.is_continuous else "tanh"
            }
        if task.steps is not None and task.steps < 400_000:
            activation = {"network.activation": "relu" if task.is_continuous else "tanh"}
            return defaults(lr=1e-3, segment_steps=64, batch_size=128) | activation
        # Large batches start more slowly, and end nearer to the best policy.
        return defaults(lr=3e-3, segment_steps=256, batch_size=512, epochs=8) | {"network.activation": "tanh"}


class ReinforceSettings(PolicySettings):
    segment_steps: PositiveInt = 16
    """An update learns from the episodes that begin within this many steps, and waits for their ends."""
    lr: PositiveFloat = 5e-3
    max_grad_norm: NonNegativeFloat = 0
    baseline: bool = True
    """Subtract a learned value from each return."""
    longest_episode: PositiveInt = 2000
    """An episode is cut after about this many steps, so that an update always comes."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised, and a mean beyond the action's bounds has a penalty."""
        return task.defaults(bounds_weight=0.1 * task.is_continuous)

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
            actions=("discrete", "multi-discrete", "continuous", "mixed"),
            defaults={"env": {"num_envs": 8}, "network": {}, "runner": {"name": runner}},
            trial={
                "algorithm": {"lr": 0.01, "segment_steps": 8, "initial_std": 0.4},
                "network.hidden": [16],
            },
        )
