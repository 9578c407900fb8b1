"""Calls a module as plain PyTorch from within a recorded graph, forwards and backwards."""

from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from rlplug.gradient.recording.recorder import Recorder

Slot = tuple[nn.Module, str]


def call_plainly(
    recorder: Recorder,
    module: nn.Module,
    own: Sequence[tuple[nn.Module, str, Tensor]],
    function: Callable[[Sequence[Tensor]], Tensor],
    inputs: list[Tensor],
) -> Tensor:
    """`function` runs `module`, whose `own` tensors TorchRL may have swapped for a target network's."""
    modules, slots = list(module.modules()), list[Slot]()
    tensors = [getattr(owner, name) for owner, name, it in own if isinstance(it, nn.Parameter)]
    if any(map(is_not, tensors, (it for *_, it in own if isinstance(it, nn.Parameter)))):
        slots = [(owner, name) for owner, name, _ in own]
        tensors = [getattr(*slot) for slot in slots]
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, [*inputs, *tensors])):
        recorder.refuse("calls a network that is not recorded under vmap")
    if recorder.obstacle is not None:
        return function(inputs)
    return _Step.apply(
        recorder, _Call(modules, slots, function, len(inputs), inputs + tensors), *inputs, *tensors
    )


class _Call:
    def __init__(
        self, modules: list[nn.Module], slots: list[Slot], function: Any, count: int, tensors: list[Tensor]
    ) -> None:
        self.modules, self.slots, self.function, self.count = modules, slots, function, count
        self.modes = [module.training for module in modules]
        self.is_learning = torch.is_grad_enabled()
        self.needs_gradient = [self.is_learning and it.requires_grad for it in tensors]
        self.parameters = [] if slots else tensors[count:]
        self.passed = len(tensors) - len(self.parameters)

    def forward(self, *tensors: Tensor) -> Tensor:
        leaves = [
            it.detach().requires_grad_(need) for it, need in zip(tensors, self.needs_gradient, strict=False)
        ]
        modes = [module.training for module in self.modules]
        displaced = [_put(slot, leaf) for slot, leaf in zip(self.slots, leaves[self.count :], strict=True)]
        _set_modes(self.modules, self.modes)
        try:
            with torch.set_grad_enabled(self.is_learning):
                self.result: Tensor = self.function(leaves[: self.count])
        finally:
            _set_modes(self.modules, modes)
            for undo in reversed(displaced):
                undo()
        self.leaves = [
            it for it, need in zip(leaves + self.parameters, self.needs_gradient, strict=True) if need
        ]
        return self.result.detach().clone(memory_format=torch.contiguous_format)

    def backward(self, gradient: Tensor) -> list[Tensor]:
        if not self.result.requires_grad:
            return list(map(torch.zeros_like, self.leaves))
        found = torch.autograd.grad(
            self.result, self.leaves, gradient, retain_graph=True, materialize_grads=True
        )
        return [torch.empty_like(leaf).copy_(it) for leaf, it in zip(self.leaves, found, strict=True)]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, call: _Call, *tensors: Tensor) -> Tensor:
        context.recorder, context.call = recorder, call
        return recorder.call_plainly(call.forward, tensors[: call.passed])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise SecondDerivative
        found = iter(context.recorder.call_plainly(context.call.backward, [gradient]))
        return None, None, *(next(found) if need else None for need in context.call.needs_gradient)


class SecondDerivative(Exception):
    """A loss differentiates a gradient, which a plain call cannot pass on."""


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, mode in zip(modules, modes, strict=True):
        vars(module)["training"] = mode


def _put(slot: Slot, tensor: Tensor) -> Callable[[], Any]:
    """An attribute comes before a parameter of the same name. Gives the function that undoes it."""
    owner, name = slot
    table: dict[str, Any] = owner._buffers if name in owner._buffers else vars(owner)
    before, table[name] = table.get(name), tensor
    return lambda: table.pop(name) if before is None else table.__setitem__(name, before)
