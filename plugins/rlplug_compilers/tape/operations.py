"""ATen's operations, by name, as instructions. One with an argument that is not here is unsupported."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from rlplug_compilers.tape.machine import Code
from rlplug_compilers.tape.writer import Unsupported, Writer


def arithmetic(writer: Writer) -> dict[str, Callable[..., Any]]:
    """These work in float32, with truth as 1. A result need only have the right elements, in their order."""
    add, sub, mul, div, high, low, lt, le, eq, where, addcmul, sqrt, exp, log, log1p, power, copysign = (
        partial(writer.map, Code[name])
        for name in "ADD SUB MUL DIV MAX MIN LT LE EQ WHERE ADDCMUL SQRT EXP LOG LOG1P POW COPYSIGN".split()  # noqa: SIM905
    )

    def scaled(tensor: Any, factor: float) -> Any:
        return (
            tensor if factor == 1 else mul(tensor, factor) if isinstance(tensor, Tensor) else tensor * factor
        )

    def clamp(x: Tensor, least: Any = None, most: Any = None) -> Tensor:
        x = x if least is None else high(x, least)
        return x if most is None else low(x, most)

    def mean(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
        total = writer.sum(x, dims)
        return div(total, x.numel() // total.numel())

    def variance(x: Tensor, dims: Any = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
        total = writer.sum(mul(centred := sub(x, mean(x, dims)), centred), dims)
        return div(total, max(x.numel() // total.numel() - correction, 0))

    def extreme(x: Tensor, dim: int, keepdim: bool = False, sign: int = 1) -> tuple[Tensor, Tensor]:
        index = writer.argmax(scaled(x, sign), dim)
        return writer.indexed(Code.GATHER, x, dim, index), index

    def extreme_value(x: Tensor, dims: Any = (), keepdim: bool = False, sign: int = 1) -> Tensor:
        for dim in dims or range(x.ndim):
            x = extreme(x, dim, sign=sign)[0]
        return x

    def log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
        return sub(x := sub(x, extreme(x, dim)[0]), log(writer.sum(exp(x), [dim])))

    def softmax(x: Tensor, dim: int, _: bool) -> Tensor:
        return div(x := exp(sub(x, extreme(x, dim)[0])), writer.sum(x, [dim]))

    def sigmoid(x: Tensor) -> Tensor:
        return div(1, add(exp(mul(x, -1)), 1))

    def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
        return where(lt(threshold, steep := scaled(x, beta)), x, scaled(log1p(exp(steep)), 1 / beta))

    def unreduced(loss: Tensor, reduction: int) -> Tensor:
        if reduction:
            raise Unsupported
        return loss

    def huber(x: Tensor, y: Tensor, reduction: int = 1, beta: float = 1) -> Tensor:
        error = copysign(sub(x, y), 1)
        loss = where(lt(error, beta), div(mul(error, error), 2 * beta), sub(error, beta / 2))
        return unreduced(loss, reduction)

    def raised(x: Any, exponent: Any) -> Tensor:
        is_simple = not isinstance(exponent, Tensor) and exponent in (1, 2)
        return mul(x, x if exponent == 2 else 1) if is_simple else power(x, exponent)

    def addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if bias.shape == right.shape[1:]:
            return writer.product(left, right, bias)
        return add(writer.product(left, right), bias)

    return {
        "add": lambda x, y, alpha=1: add(x, scaled(y, alpha)),
        "sub": lambda x, y, alpha=1: sub(x, scaled(y, alpha)),
        "rsub": lambda x, y: sub(y, x),
        "mul": mul,
        "div": lambda x, y: div(x, y),
        "neg": lambda x: mul(x, -1),
        "abs": lambda x: copysign(x, 1),
        "sgn": lambda x: sub(lt(0, x), lt(x, 0)),
        "copysign": copysign,
        "reciprocal": partial(div, 1),
        "addcmul": lambda x, y, z, value=1: addcmul(x, scaled(y, value), z),
        "addcdiv": lambda x, y, z, value=1: addcmul(x, div(y, z), value),
        "lerp": lambda x, y, weight: addcmul(x, sub(y, x), weight),
        "maximum": high,
        "minimum": low,
        "clamp": clamp,
        "clamp_min": high,
        "clamp_max": low,
        "relu": lambda x: high(x, 0),
        "pow": raised,
        "sqrt": sqrt,
        "rsqrt": lambda x: div(1, sqrt(x)),
        "exp": exp,
        "expm1": partial(writer.map, Code.EXPM1),
        "erf": partial(writer.map, Code.ERF),
        "log": log,
        "log1p": log1p,
        "tanh": partial(writer.map, Code.TANH),
        "sigmoid": sigmoid,
        "softplus": softplus,
        "lt": lt,
        "le": le,
        "gt": lambda x, y: lt(y, x),
        "ge": lambda x, y: le(y, x),
        "eq": eq,
        "ne": lambda x, y: sub(1, eq(x, y)),
        "logical_and": lambda x, y: mul(
            *(it if it.dtype == torch.bool else sub(1, eq(it, 0)) for it in (x, y))
        ),
        "logical_not": lambda x: eq(x, 0),
        "bitwise_and": mul,
        "bitwise_or": high,
        "bitwise_not": lambda x: eq(x, 0),
        "where": where,
        "masked_fill": lambda x, mask, value: where(mask, value, x),
        "sum": lambda x, dims=None, keepdim=False: writer.sum(x, dims),
        "mean": mean,
        "var": variance,
        "var_mean": lambda x, dims=None, **options: (variance(x, dims, **options), mean(x, dims)),
        "std": lambda *arguments, **options: sqrt(variance(*arguments, **options)),
        "dot": lambda x, y: writer.sum(mul(x, y)),
        "argmax": lambda x, dim, keepdim=False: writer.argmax(x, dim),
        "max": extreme,
        "min": partial(extreme, sign=-1),
        "amax": extreme_value,
        "amin": partial(extreme_value, sign=-1),
        "_log_softmax": log_softmax,
        "_softmax": softmax,
        "gather": lambda x, dim, index: writer.indexed(Code.GATHER, x, dim, index),
        "scatter": lambda x, dim, index, values: writer.indexed(Code.SCATTER, x, dim, index, _tensor(values)),
        "scatter_add": partial(writer.indexed, Code.SCATTER_ADD),
        "mm": writer.product,
        "addmm": addmm,
        "mv": lambda x, y: writer.product(x, y[:, None]),
        "bmm": lambda x, y: _joined(writer, [writer.product(*it)[None] for it in zip(x, y, strict=True)]),
        "mse_loss": lambda x, y, reduction=1: unreduced(raised(sub(x, y), 2), reduction),
        "smooth_l1_loss": huber,
        "mse_loss_backward": lambda g, x, y, reduction: unreduced(mul(mul(sub(x, y), 2), g), reduction),
        "smooth_l1_loss_backward": lambda g, x, y, reduction, beta: unreduced(
            mul(clamp(div(sub(x, y), beta), -1, 1), g), reduction
        ),
        "tanh_backward": partial(writer.map, Code.TANH_SLOPE),
        "sigmoid_backward": lambda g, y: mul(mul(g, sub(1, y)), y),
        "threshold_backward": lambda g, x, threshold: where(le(x, threshold), 0, g),
        "softplus_backward": lambda g, x, beta, threshold: where(
            lt(threshold, steep := scaled(x, beta)), g, mul(g, sigmoid(steep))
        ),
        "_log_softmax_backward_data": lambda g, y, dim, _: sub(g, mul(exp(y), writer.sum(g, [dim]))),
        "_softmax_backward_data": lambda g, y, dim, _: mul(y, sub(g, writer.sum(mul(g, y), [dim]))),
    }


def movements(writer: Writer) -> dict[str, Callable[..., Any]]:
    """These take the result's place first, and are exact for integers too."""
    copy = writer.copy

    def filled(value: float) -> Callable[..., Tensor]:
        return lambda out, *_, **__: copy(out, value)

    def within_zeros(out: Tensor, view: Tensor, values: Tensor) -> None:
        copy(out, 0)
        copy(view, values)

    def roll(out: Tensor, x: Tensor, shifts: list[int], dims: list[int]) -> None:
        if len(dims) != 1:
            raise Unsupported
        size = x.shape[dims[0]]
        _joined(writer, x.split([size - shifts[0] % size, shifts[0] % size], dims[0])[::-1], dims[0], out)

    return {
        **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), filled(0)),
        **dict.fromkeys(("ones", "ones_like", "new_ones"), filled(1)),
        **dict.fromkeys(("empty", "empty_like", "new_empty"), lambda *_, **__: None),
        **dict.fromkeys(
            ("clone", "_to_copy", "scalar_tensor", "lift_fresh_copy"), lambda out, x, **_: copy(out, x)
        ),
        **dict.fromkeys(("copy", "fill", "full", "full_like"), lambda out, _, x, *__, **___: copy(out, x)),
        "cat": lambda out, parts, dim=0: _joined(writer, parts, dim, out),
        "stack": lambda out, parts, dim=0: _joined(writer, [it.unsqueeze(dim) for it in parts], dim, out),
        "roll": roll,
        "select_backward": lambda out, g, _, dim, index: within_zeros(out, out.select(dim, index), g),
        "slice_backward": lambda out, g, _, *where: within_zeros(out, torch.ops.aten.slice(out, *where), g),
    }


def _joined(writer: Writer, parts: Any, dim: int = 0, out: Tensor | None = None) -> Tensor:
    parts = [part for part in parts if prod(part.shape)]
    out = torch.empty(len(parts), *parts[0].shape[1:]) if out is None else out
    for place, part in zip(out.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        writer.copy(place, part)
    return out


def _tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise Unsupported
    return value
