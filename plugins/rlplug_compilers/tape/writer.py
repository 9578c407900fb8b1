"""Writes instructions. Tensors here stand for places in memory, and nothing reads their values."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from rlplug_compilers.tape.machine import COPY_DIMS, KINDS, SIZES, TILE_COLUMNS, WIDTH, Code

LARGEST = 2**17  # elements. Beyond this, a tensor for each result would crowd the caches.
# With each one's count of operands. The general loops would not be vectorised over their own result.
IN_PLACE = {Code.ADDCMUL: (Code.ACCUMULATE, 4), Code.MUL: (Code.SCALE, 3), Code.ADD: (Code.ADD, 3)}


class Unsupported(Exception):
    """The graph is left to another compiler."""


class Writer:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.bases = {it.untyped_storage().data_ptr(): index for index, it in enumerate(inputs, 1)}
        self.rows: list[list[int]] = []
        self.kept: list[Tensor] = [*inputs]

    def write(self, code: Code, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """The first tensor takes the result."""
        row = [int(code)]
        for tensor in tensors:
            start = tensor.untyped_storage().data_ptr()
            if tensor.numel() > LARGEST or not tensor.is_cpu:
                raise Unsupported
            row += (
                [self.bases[start], tensor.data_ptr() - start]
                if start in self.bases
                else [0, tensor.data_ptr()]
            )
        row += [0] * (SIZES - len(row)) + list(sizes)
        self.rows.append(row + [0] * (WIDTH - len(row)))
        self.kept += tensors
        return tensors[0]

    def copy(self, out: Tensor, source: Any) -> Tensor:
        """With broadcasting, and from any kind to any."""
        if not isinstance(source, Tensor):
            source = torch.tensor(source, dtype=out.dtype)
        elif source.untyped_storage().data_ptr() == out.untyped_storage().data_ptr() and out.numel():
            source = self.copy(torch.empty(source.shape, dtype=source.dtype), source)  # they may overlap
        names = [str(it.dtype).removeprefix("torch.") for it in (out, source)]
        if names[0] not in KINDS[:4] or names[1] not in KINDS:
            raise Unsupported
        source, dims = source.expand(out.shape), list[list[int]]()
        for out_step, step, count in sorted(zip(out.stride(), source.stride(), out.shape, strict=True)):
            steps = [out_step * out.element_size(), step * source.element_size()]
            if dims and [dims[-1][0] * it for it in dims[-1][1:]] == steps:
                dims[-1][0] *= count
            elif count != 1:
                dims.append([count, *steps])
        if len(dims) > COPY_DIMS:
            raise Unsupported
        if dims and dims[0][0] < 8:  # a short innermost loop costs more than strides do
            dims.sort(reverse=True)
        sizes = [it for dim in dims + [[1, 0, 0]] * (COPY_DIMS - len(dims)) for it in dim]
        return self.write(Code.COPY, [out, source], [*sizes, *map(KINDS.index, names)])

    def store(self, out: Tensor, result: Tensor) -> None:
        """`copy`, for the result of the last instruction, which nothing else reads.

        An optimiser's steps are made in place, or they would undo what other workers write meanwhile.
        """
        last = self.rows[-1] if self.rows else [-1]
        code, operands = IN_PLACE.get(last[0], (None, 0))  # type: ignore[call-overload]
        is_step = code and self.kept[-operands] is result and self.kept[1 - operands].is_set_to(out)
        if is_step and out.dtype == torch.float32:
            last[:3] = code, *last[3:5]
        else:
            self.copy(out, result.view(out.shape))

    def plain(self, value: Any, shape: Any = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """As one unbroken block of this shape and kind."""
        if not isinstance(value, Tensor):
            return torch.full(shape, value, dtype=dtype)
        value = value if shape is None else value.expand(shape)
        is_plain = value.is_contiguous() and value.dtype == dtype
        return value if is_plain else self.copy(torch.empty(value.shape, dtype=dtype), value)

    def map(self, code: Code, *operands: Any) -> Tensor:
        shape = torch.broadcast_tensors(*(it for it in operands if isinstance(it, Tensor)), torch.empty(()))[
            0
        ].shape
        if code != Code.WHERE_INT:
            return self.write(
                code, [torch.empty(shape), *(self.plain(it, shape) for it in operands)], [prod(shape)]
            )
        choices = (self.plain(it, shape, torch.int64) for it in operands[1:])
        tensors = [torch.empty(shape, dtype=torch.int64), self.plain(operands[0], shape), *choices]
        return self.write(code, tensors, [prod(shape)])

    def product(self, left: Tensor, right: Tensor, bias: Any = 0) -> Tensor:
        """`bias` is a row, or 0."""
        (rows, depth), columns = left.shape, right.shape[1]
        # Transposed, a narrow product wastes less of each tile, and a few rows spare repacking the weights.
        is_narrow = columns < TILE_COLUMNS <= rows and not isinstance(bias, Tensor)
        if is_narrow or (rows <= TILE_COLUMNS and right.stride(1) != 1 and depth * columns > 4096):
            turned = self._tiled(right.T, left.T, 0).T
            return self.map(Code.ADD, turned, bias) if isinstance(bias, Tensor) else turned
        return self._tiled(left, right, bias)

    def _tiled(self, left: Tensor, right: Tensor, bias: Any) -> Tensor:
        (rows, depth), columns = left.shape, right.shape[1]
        padded = -(-columns // TILE_COLUMNS) * TILE_COLUMNS
        # Rows this far apart compete for a few of the cache's sets, so a much used operand is repacked.
        is_crowded = right.stride(0) >= 128 and depth >= 64 and rows >= 32
        steps = right.stride(0), TILE_COLUMNS
        if padded != columns or right.stride(1) != 1 or is_crowded:
            panels = torch.zeros(padded // TILE_COLUMNS, depth, TILE_COLUMNS)
            for panel, part in zip(panels, right.split(TILE_COLUMNS, 1), strict=True):
                self.copy(panel[:, : part.shape[1]], part)
            right, steps = panels, (TILE_COLUMNS, depth * TILE_COLUMNS)
        if padded != columns and isinstance(bias, Tensor):
            self.copy((packed := torch.zeros(padded))[:columns], bias)
            bias = packed
        tensors = [torch.empty(rows, padded), left, right, self.plain(bias, [padded])]
        strides = [4 * it for it in (*left.stride(), *steps)]
        return self.write(Code.PRODUCT, tensors, [rows, depth, padded, *strides])[:, :columns]

    def sum(self, tensor: Tensor, dims: Any = None) -> Tensor:
        """It keeps the dimensions."""
        dims = sorted(dim % tensor.ndim for dim in dims or range(tensor.ndim)) if tensor.ndim else []
        if not dims or dims != list(range(dims[0], dims[-1] + 1)):
            for dim in dims:
                tensor = self.sum(tensor, [dim])
            return self.copy(torch.empty(tensor.shape), tensor)
        shape = tensor.shape
        out = torch.empty([1 if dim in dims else size for dim, size in enumerate(shape)])
        sizes = prod(shape[: dims[0]]), prod(shape[dims[0] : dims[-1] + 1]), prod(shape[dims[-1] + 1 :])
        return self.write(Code.SUM, [out, self.plain(tensor)], sizes)

    def argmax(self, tensor: Tensor, dim: int) -> Tensor:
        """It keeps the dimension."""
        out = torch.empty(tensor.narrow(dim, 0, 1).shape, dtype=torch.int64)
        return self.write(Code.ARGMAX, [out, self.plain(tensor)], _around(tensor, dim))

    def indexed(
        self, code: Code, whole: Tensor, dim: int, index: Tensor, values: Tensor | None = None
    ) -> Tensor:
        """Gathers from `whole`, or scatters `values` into a copy of it."""
        if (
            whole.ndim != index.ndim
            or not index.numel()
            or whole.narrow(dim, 0, 1).shape != index.narrow(dim, 0, 1).shape
        ):
            raise Unsupported
        if values is None:
            out, source = torch.empty(index.shape), self.plain(whole)
        else:
            out, source = (
                self.copy(torch.empty(whole.shape), whole),
                self.plain(values[tuple(map(slice, index.shape))]),
            )
        tensors = [out, source, self.plain(index, dtype=torch.int64)]
        return self.write(code, tensors, [*_around(whole, dim), index.shape[dim]])


def _around(tensor: Tensor, dim: int) -> tuple[int, int, int]:
    dim %= tensor.ndim
    return prod(tensor.shape[:dim]), tensor.shape[dim], prod(tensor.shape[dim + 1 :])
