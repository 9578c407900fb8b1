"""How the on-policy algorithms start from a policy that was learned elsewhere."""

import math
from typing import Any

from tensordict import TensorDictBase

from rlplug import GradientAlgorithm, Schedule, Setup

ACTOR, CRITIC, VALUE_HEAD = "module.0.module.0.", "module.0.module.1.", "module.2."


class OnPolicy(GradientAlgorithm):
    @classmethod
    def adapted(cls, setup: Setup, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """A cloned actor may lack the critic, or have one that a shared trunk leaves no place for."""

        def has(keys: Any, prefix: str) -> bool:
            return any(key.startswith(prefix) for key in keys)

        if least := setup.settings.least_std:
            state = state | {
                key: it.clamp_min(math.log(least)) for key, it in state.items() if key.endswith("log_scale")
            }
        if has(state, VALUE_HEAD) and (has(own, CRITIC) or not has(state, CRITIC)):
            return state
        fresh = {key: it for key, it in own.items() if key.startswith((CRITIC, VALUE_HEAD))}
        fresh |= {
            key: state.get(key.replace(CRITIC, ACTOR), it)
            for key, it in fresh.items()
            if ".normalizers." in key
        }
        return {key: it for key, it in state.items() if not key.startswith((CRITIC, VALUE_HEAD))} | fresh


class PolicyGate(Schedule):
    """Is 0 until the policy starts to learn, and then 1."""

    traceable = True

    def __init__(self, steps: int) -> None:
        super().__init__(0, 1, steps)

    def at(self, steps: int) -> float:
        return float(steps >= self.steps)

    def forward(self, losses: TensorDictBase) -> TensorDictBase:
        keys = [it for it in ("loss_objective", "loss_entropy", "loss_bounds") if it in losses and self.steps]
        return losses.update({key: losses[key] * self.value for key in keys})
