"""Off-policy actor-critics for continuous actions, with twin critics: `sac` and `td3`."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rlplug import GRADIENT_METRICS, AlgorithmPlugin, Fraction, Task, hookimpl
from rlplug_buffers import ReplaySettings

RLPLUG_API = 1

METRICS = ("loss_actor", "loss_critic", "loss_temperature", "temperature", "entropy", "value")


class TwinSettings(ReplaySettings):
    has_critic = True

    segment_steps: PositiveInt = 1
    lr: PositiveFloat = 3e-4
    max_grad_norm: NonNegativeFloat = 0
    batch_size: PositiveInt = 256
    steps_per_update: Annotated[float, Field(ge=1e-4)] = 1
    target_rate: Fraction = 0.005
    """The share of the way that a target network moves toward its source, at each of its updates."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """Rewards and vectors are normalised, targets span 3 steps, and the warm-up holds its random actions.
        Without images the learning rate falls, and a small task gets 128 x 128 units and batches of 128."""
        own = {"n_step": 3, "longest_hold": 100, "learning_starts": min((task.steps or 50_000) // 10, 5000)}
        own |= {"learning_starts": 0} if "data.path" in task.given else {}
        defaults = task.defaults(raw_with=("temperature", "learn_temperature"), **own)
        if not task.spaces.has_images:
            defaults |= {
                "buffer.capacity": 300_000,
                "algorithm.lr": 1e-3,
                "algorithm.lr_schedule": "inverse-root",
            }
            defaults |= {} if task.is_large else {"algorithm.batch_size": 128, "network.hidden": [128, 128]}
        return defaults | cls.for_many_environments(task)

    def may_change(self, key: str) -> bool:
        return key != "learning_starts" and super().may_change(key)  # it would rewind the random warm-up


class SacSettings(TwinSettings):
    temperature: PositiveFloat = 1
    """Weight of the entropy: its first value, if it is learned."""
    learn_temperature: bool = True
    """Adjust the temperature so that the entropy approaches `target_entropy`."""
    target_entropy: float | None = None
    """For actions that range from -1 to 1. Default: minus the number of their dimensions."""

    anchor_steps: NonNegativeInt = 0
    """To go on from a good policy: it acts in the warm-up too, and is held near the buffer's actions by a
    penalty that fades over so many steps."""

    @classmethod
    def suited_defaults(cls, task: Task) -> dict[str, Any]:
        """As for td3, with a first temperature that fits normalised rewards. A cloned policy is anchored."""
        defaults = super().suited_defaults(task)
        if task.is_cloned:
            own = {"anchor_steps": max(2 * (task.steps or 0), 50_000), "temperature": 1e-4}
            return defaults | {f"algorithm.{key}": it for key, it in own.items()}
        is_scaled = (
            defaults["algorithm.normalize_rewards"] and "algorithm.normalize_rewards" not in task.given
        )
        has_goals = task.given.get("buffer.name") == "hindsight"  # whose rewards are near 1
        return defaults | ({"algorithm.temperature": 0.02} if is_scaled or has_goals else {})

    def may_change(self, key: str) -> bool:
        is_fixed = key == "learn_temperature" or (key == "temperature" and self.learn_temperature)
        return not is_fixed and super().may_change(key)


class Td3Settings(TwinSettings):
    lr: PositiveFloat = 1e-3
    exploration_noise: NonNegativeFloat = 0.1
    """Deviation of the noise on an action in training. An action's range counts as -1 to 1."""
    target_noise: NonNegativeFloat = 0.2
    """Deviation of the noise on the next action in a target."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The limit of that noise."""
    policy_delay: PositiveInt = 2
    """Updates of the critics for each update of the actor and the targets."""


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    for name, settings, implementation, summary in (
        ("sac", SacSettings, "sac:Sac", "Soft actor-critic"),
        ("td3", Td3Settings, "td3:Td3", "Twin delayed deterministic policy gradient"),
    ):
        yield AlgorithmPlugin(
            name=name,
            summary=summary,
            settings=settings,
            implementation=f"rlplug_continuous.{implementation}",
            metrics=(*GRADIENT_METRICS, *METRICS),
            actions=("continuous",),
            defaults={
                "network": {"hidden": [256, 256], "activation": "relu", "init": "uniform"},
                "buffer": {"name": "uniform"},
                "runner": {"name": "sync"},
            },
            trial={
                "algorithm": {"learning_starts": 200, "batch_size": 64, "steps_per_update": 2, "lr": 0.003},
                "algorithm.target_rate": 0.05,
                "network.hidden": [32, 32],
                # The known answers are values without an entropy bonus.
                **(
                    {"algorithm.temperature": 0.01, "algorithm.learn_temperature": False}
                    if name == "sac"
                    else {}
                ),
            },
        )
