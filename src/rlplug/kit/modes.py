"""Acting and target networks are in evaluation mode, and learning is in training mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import LossModule

_is_trained = ContextVar("is_trained_agent", default=False)
_wants_values = ContextVar("wants_values", default=True)


def wants_values() -> bool:
    return _wants_values.get()


@contextmanager
def without_values() -> Iterator[None]:
    """A critic's network need not run, since no one will read what it gives."""
    token = _wants_values.set(False)
    try:
        yield
    finally:
        _wants_values.reset(token)


def is_trained_agent() -> bool:
    """Whether the policy is acting for a saved or an evaluated agent, and not to collect experience."""
    return _is_trained.get()


@contextmanager
def acting(modules: Sequence[nn.Module], is_trained: bool) -> Iterator[None]:
    """Afterwards each module has its own mode again, so one that was frozen on purpose stays so."""
    token, switched = _is_trained.set(is_trained), _to_evaluation(modules)
    try:
        with torch.no_grad():
            yield
    finally:
        _to_training(switched)
        _is_trained.reset(token)


def functional_networks(root: nn.Module) -> Iterator[tuple[LossModule, nn.Module, Any, Any]]:
    """Each network whose parameters a TorchRL loss swaps in: the loss, it, those, and any target's."""
    for loss in root.modules():
        for name, parameters in loss._modules.items() if isinstance(loss, LossModule) else ():
            network = getattr(loss, name.removesuffix("_params"), None) if name.endswith("_params") else None
            if isinstance(network, nn.Module) and not name.startswith("target_"):
                yield loss, network, parameters, loss._modules.get(f"target_{name}")


def keep_targets_in_evaluation_mode(algorithm: nn.Module) -> None:
    """A TorchRL target is the trained module with other tensors. A copy is known by its name."""
    for name, module in algorithm.named_modules():
        if "target" in name.rpartition(".")[2] and type(module).__name__ != "TensorDictParams":
            module.eval()
    for _, network, _, targets in functional_networks(algorithm):
        if targets is not None and (first := next(iter(network.state_dict()), None)):
            switch = _TargetSwitch(network, first, targets)
            for module in _entries(network):
                module.register_forward_pre_hook(switch.enter)
                module.register_forward_hook(switch.leave, always_call=True)


class _TargetSwitch:
    def __init__(self, network: nn.Module, key: str, targets: Any) -> None:
        self._network, self._path, self._targets = network, tuple(key.split(".")), targets
        self._switched: list[list[nn.Module]] = []

    def enter(self, module: nn.Module, _: Any) -> None:
        tensor: Any = self._network
        for name in self._path:
            tensor = getattr(tensor, name, None)
        target = self._targets.get(self._path, None)
        is_target = isinstance(tensor, Tensor) and target is not None and _memory(tensor) == _memory(target)
        self._switched.append(_to_evaluation(list(module.modules())) if is_target and module.training else [])

    def leave(self, *_: Any) -> None:
        _to_training(self._switched.pop())


def _entries(network: nn.Module) -> list[nn.Module]:
    """A loss may call the steps of a sequence one by one."""
    steps = network.module if isinstance(network, TensorDictSequential) else ()
    return [
        network,
        *(it for step in (steps.values() if hasattr(steps, "values") else steps) for it in _entries(step)),
    ]  # type: ignore[operator, union-attr]


def _memory(tensor: Tensor) -> int:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata


def _to_evaluation(modules: Sequence[nn.Module]) -> list[nn.Module]:
    switched = [module for module in modules if module.training]
    for module in switched:
        vars(module)["training"] = False  # `eval` would take longer than a small network does
    return switched


def _to_training(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        vars(module)["training"] = True
