"""Parallelised Q-networks (Gallici et al., 2024)."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field, NonNegativeFloat, PositiveInt

from rlplug import AlgorithmPlugin, Fraction, GradientSettings, NetworkPlugin, NetworkSettings, hookimpl

RLPLUG_API = 1


class PqnSettings(GradientSettings):
    segment_steps: PositiveInt = 32
    max_grad_norm: NonNegativeFloat = 10
    q_lambda: Fraction = 0.65
    """Lambda of the return; 0 gives one-step targets."""
    epochs: PositiveInt = 4
    """Passes over each segment."""
    minibatches: PositiveInt = 4
    """Updates in each pass."""
    epsilon_end: Fraction = 0.05
    """The last chance of a random action. It starts at 1."""
    exploration_steps: PositiveInt = 50_000
    """Steps over which that chance falls."""

    def may_change(self, key: str) -> bool:
        return key != "exploration_steps" and super().may_change(key)


class LayerNormSettings(NetworkSettings):
    hidden: list[PositiveInt] = Field(default_factory=lambda: [128, 128])
    """Units in each layer."""


@hookimpl
def rlplug_algorithms() -> Iterator[AlgorithmPlugin]:
    yield AlgorithmPlugin(
        name="pqn",
        summary="Q(lambda) with no replay and no target network",
        settings=PqnSettings,
        implementation="rlplug_pqn.algorithm:Pqn",
        actions=("discrete",),
        defaults={"env": {"num_envs": 16}, "network": {"name": "layer-norm-mlp"}, "runner": {"name": "sync"}},
    )


@hookimpl
def rlplug_networks() -> Iterator[NetworkPlugin]:
    yield NetworkPlugin(
        name="layer-norm-mlp",
        summary="Fully connected layers, each normalised",
        settings=LayerNormSettings,
        implementation="rlplug_pqn.network:LayerNormMlp",
    )


@hookimpl
def rlplug_recipes() -> Iterator[Path]:
    yield Path(__file__).with_name("recipes")
