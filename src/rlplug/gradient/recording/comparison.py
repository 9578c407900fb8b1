"""Whether a compiled function still gives what the plain one does, allowing for rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rlplug.contracts.compiler import Recording

TOLERANCE = 1e-3  # of a result's length
NUDGE, NUDGES = 4e-6, 24


def outline(recording: Recording) -> list[tuple[Any, Any, str]]:
    """For each operation: its kind, the Python values that it was given, and its line."""
    inputs = [node for node in recording.graph.nodes if node.op == "placeholder"]
    tensors = dict(zip(inputs[len(recording.examples) :], recording.captured, strict=True))

    def shown(node: fx.Node) -> Any:
        return tensors[node].tolist() if node.meta.get("is_constant") else None

    return [
        (
            getattr(node.target, "__name__", ""),
            repr(fx.map_arg((node.args, node.kwargs), shown)),
            node.meta.get("line", "it"),
        )
        for node in recording.graph.nodes
        if node.op == "call_function"
    ]


def first_difference(before: list[Any], now: list[Any]) -> str | None:
    for old, new in zip([*before, (None, None, "it")], [*now, (None, None, "it")], strict=False):
        if old[:2] != new[:2]:
            what = (
                "uses a Python value that has changed"
                if old[0] == new[0]
                else "takes another branch than before"
            )
            return f"{new[2]} {what}"
    return None


def gaps(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """The distance between each two results, as a share of the length of the second."""
    shares = []
    for first, second in zip(found, expected, strict=True):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return torch.full((len(expected),), torch.inf)
        first, second = first.detach().cpu().double(), second.detach().cpu().double()
        is_same = (first == second) | (first.isnan() & second.isnan())
        distance = torch.where(is_same, 0, first - second).nan_to_num(torch.inf, torch.inf).norm()
        shares.append(distance / second.nan_to_num(0, 0, 0).norm().clamp_min(1e-6))
    return torch.stack(shares) if shares else torch.zeros(0)


def nudged(recording: Recording, inputs: list[Tensor], seed: int) -> tuple[list[Tensor], Recording]:
    """Copies, in which each float has moved by a few units of its last place."""
    generator = torch.Generator().manual_seed(seed)
    layouts = [node.meta.get("layout") for node in recording.graph.nodes]
    size = (
        0.01
        if any(getattr(it, "dtype", None) in (torch.bfloat16, torch.float16) for it in layouts)
        else NUDGE
    )

    def nudge(tensor: Tensor) -> Tensor:
        copy = copy_of(tensor)
        if tensor.is_floating_point() and 0 not in tensor.stride():
            copy.mul_(1 + size * torch.randn(tensor.shape, generator=generator).to(tensor.device))
        return copy

    return list(map(nudge, inputs)), Recording(recording.graph, inputs, list(map(nudge, recording.captured)))


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, also where they leave gaps or repeat elements."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride())
