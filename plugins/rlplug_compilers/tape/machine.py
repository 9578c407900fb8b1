"""The kernel. An instruction is a row: its code, four operands as (base, offset), and its sizes.

An operand's address is `bases[base] + offset`, so that a graph's inputs may move between calls.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from rlplug import Array

Code = IntEnum(
    "Code",
    "COPY PRODUCT SUM ARGMAX GATHER SCATTER SCATTER_ADD WHERE_INT ADD SUB MUL DIV MAX MIN "
    "LT LE EQ WHERE ADDCMUL ACCUMULATE SCALE TANH_SLOPE SQRT EXP EXPM1 ERF TANH LOG LOG1P POW COPYSIGN",
)
KINDS = ("float32", "int64", "bool", "int32", "uint8", "float64")
"""It writes only the first four."""
SIZES, WIDTH, COPY_DIMS = 9, 23, 4
TILE_ROWS, TILE_COLUMNS = 4, 16
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
part = njit(no_cpython_wrapper=True, fastmath={"contract"}, **OPTIONS)
F = np.float32


def _pointer_to(kind: Any) -> Any:
    pointer = types.CPointer(kind)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return intrinsic(lambda context, address: (pointer(types.int64), generate))


floats, doubles = _pointer_to(types.float32), _pointer_to(types.float64)
longs, ints, octets = _pointer_to(types.int64), _pointer_to(types.int32), _pointer_to(types.uint8)


@intrinsic
def _tile(context, out, out_row, left, left_row, left_step, right, right_step, bias, depth):  # type: ignore[no-untyped-def]
    """A tile of a product, summed in registers, which LLVM does not arrange for a plain loop."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        from numba.core import cgutils

        out, out_row, left, left_row, left_step, right, right_step, bias, depth = values
        vector = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), TILE_COLUMNS), [0] * TILE_COLUMNS)

        def at(kind: Any, address: Any, step: Any, index: Any) -> Any:
            return builder.inttoptr(builder.add(address, builder.mul(step, index)), kind.as_pointer())

        first = builder.load(builder.inttoptr(bias, vector.as_pointer()), align=4)
        sums = [cgutils.alloca_once_value(builder, first) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, depth) as loop:
            column = builder.load(at(vector, right, right_step, loop.index), align=4)
            start = builder.add(left, builder.mul(left_step, loop.index))
            for row, total in enumerate(sums):
                factor = builder.load(at(ir.FloatType(), start, left_row, depth.type(row)))
                spread = builder.insert_element(vector(ir.Undefined), factor, ir.IntType(32)(0))
                term = builder.fmul(builder.shuffle_vector(spread, spread, lanes), column, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), at(vector, out, out_row, depth.type(row)), align=4)

    return types.void(*[types.int64] * 9), generate


@part
def _product(out: int, left: int, right: int, bias: int, sizes: Array) -> None:
    """Strides are in bytes. Each row past the last whole tile is worked out as a tile of its own."""
    rows, depth, columns = sizes[0], sizes[1], sizes[2]
    left_row, left_step, right_step, right_panel = sizes[3], sizes[4], sizes[5], sizes[6]
    for panel in range(columns // TILE_COLUMNS):
        column = 4 * TILE_COLUMNS * panel
        row = 0
        while row < rows:
            is_whole = int(row + TILE_ROWS <= rows)
            target, source = out + 4 * columns * row + column, left + left_row * row
            _tile(  # type: ignore[call-arg]
                target,
                4 * columns * is_whole,
                source,
                left_row * is_whole,
                left_step,
                right + right_panel * panel,
                right_step,
                bias + column,
                depth,
            )
            row += TILE_ROWS if is_whole else 1


@part
def _copy_row(out: int, source: int, count: int, out_step: int, step: int, out_kind: int, kind: int) -> None:
    """Steps are in bytes, and kinds index `KINDS`."""
    if out_kind == kind == 0 and out_step == step == 4:
        for index in range(count):
            floats(out)[index] = floats(source)[index]
    elif out_kind == kind == 0 and out_step == 4 and step == 0:
        number = floats(source)[0]
        for index in range(count):
            floats(out)[index] = number
    elif out_kind == kind == 0:
        for index in range(count):
            floats(out + index * out_step)[0] = floats(source + index * step)[0]
    else:
        for _ in range(count):
            whole = longs(source)[0] if kind == 1 else ints(source)[0] if kind == 3 else octets(source)[0]
            value = floats(source)[0] if kind == 0 else doubles(source)[0] if kind == 5 else float(whole)
            if out_kind == 0:
                floats(out)[0] = value
            elif out_kind == 1:
                longs(out)[0] = whole if 1 <= kind <= 4 else np.int64(value)
            elif out_kind == 2:
                octets(out)[0] = value != 0
            else:
                ints(out)[0] = whole if 1 <= kind <= 4 else np.int64(value)
            out, source = out + out_step, source + step


@part
def _copy(out: int, source: int, sizes: Array) -> None:
    """`sizes` has a count and two strides for each dimension, innermost first, and then the two kinds."""
    for i in range(sizes[9]):
        for j in range(sizes[6]):
            for k in range(sizes[3]):
                target = out + i * sizes[10] + j * sizes[7] + k * sizes[4]
                start = source + i * sizes[11] + j * sizes[8] + k * sizes[5]
                _copy_row(target, start, sizes[0], sizes[1], sizes[2], sizes[12], sizes[13])


@njit(no_cpython_wrapper=True, fastmath={"reassoc"}, **OPTIONS)
def _sum(out: int, source: int, outer: int, length: int, inner: int) -> None:
    """Over the middle of [outer, length, inner]."""
    for block in range(outer):
        totals, terms = floats(out + 4 * block * inner), floats(source + 4 * block * length * inner)
        if inner == 1:
            total = 0.0
            for index in range(length):
                total += terms[index]
            totals[0] = total
            continue
        for index in range(inner):
            totals[index] = 0
        for row in range(length):
            for index in range(inner):
                totals[index] += terms[row * inner + index]


@part
def _select(code: int, out: int, first: int, second: int, sizes: Array) -> bool:
    """Along the middle of [outer, length, inner], by indices [outer, count, inner]. False for a bad one."""
    outer, length, inner, count = sizes[0], sizes[1], sizes[2], sizes[3]
    values = floats(first)
    for block in range(outer):
        for lane in range(inner):
            start = block * length * inner + lane
            if code == Code.ARGMAX:
                best = 0
                for index in range(1, length):
                    value, highest = values[start + index * inner], values[start + best * inner]
                    best = index if value > highest or (value != value and highest == highest) else best
                longs(out)[block * inner + lane] = best
            for place in range(block * count * inner + lane, (block + 1) * count * inner, inner):
                index = longs(second)[place]
                if not 0 <= index < length:
                    return False
                if code == Code.GATHER:
                    floats(out)[place] = values[start + index * inner]
                else:
                    before = floats(out)[start + index * inner] if code == Code.SCATTER_ADD else F(0)
                    floats(out)[start + index * inner] = before + values[place]
    return True


@njit(inline="always")
def _power_parts(x: Any) -> tuple[Any, Any]:
    """2^n and e^r - 1, for x = n ln 2 + r, in operations that vectorise. It keeps a NaN."""
    x = F(-87) if x < F(-87) else F(88) if x > F(88) else x
    shifted = x * F(1.44269504) + F(12583039)  # 1.5 * 2^23 + 127 leaves the biased exponent in the low bits
    n = shifted - F(12583039)
    r = x - n * F(0.693145752) - n * F(1.42860677e-6)
    series = F(1 / 24) + r * (F(1 / 120) + r * (F(1 / 720) + r * F(1 / 5040)))
    scale = np.int32(F(shifted).view(np.int32) << 23).view(np.float32)
    return scale, r + r * r * (F(1 / 2) + r * (F(1 / 6) + r * series))


@njit(inline="always")
def _erf(x: Any) -> Any:
    """Its Taylor series near 0, and formula 7.1.26 of Abramowitz and Stegun (1964) elsewhere."""
    square, t = x * x, F(1) / (F(1) + F(0.3275911) * abs(x))
    series = F(1 / 10) + square * (F(-1 / 42) + square * (F(1 / 216) + square * F(-1 / 1320)))
    near = F(2 / math.sqrt(math.pi)) * x * (F(1) + square * (F(-1 / 3) + square * series))
    inner = F(1.421413741) + t * (F(-1.453152027) + t * F(1.061405429))
    scale, rest = _power_parts(F(-30) if square > F(30) else -square)
    far = F(1) - t * (F(0.254829592) + t * (F(-0.284496736) + t * inner)) * (scale + scale * rest)
    return near if square < F(0.3) else math.copysign(far, x)


@part
def _map(code: int, out: Any, a: Any, b: Any, c: Any, count: int) -> None:
    """On unbroken floats. A loop for each code, so that each is vectorised."""
    if code == Code.ADD:
        for i in range(count):
            out[i] = a[i] + b[i]
    elif code == Code.SUB:
        for i in range(count):
            out[i] = a[i] - b[i]
    elif code == Code.MUL:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif code == Code.DIV:
        for i in range(count):
            out[i] = a[i] / b[i]
    elif code == Code.MAX:
        for i in range(count):
            out[i] = a[i] if (a[i] > b[i]) | (a[i] != a[i]) else b[i]
    elif code == Code.MIN:
        for i in range(count):
            out[i] = a[i] if (a[i] < b[i]) | (a[i] != a[i]) else b[i]
    elif code == Code.LT:
        for i in range(count):
            out[i] = a[i] < b[i]
    elif code == Code.LE:
        for i in range(count):
            out[i] = a[i] <= b[i]
    elif code == Code.EQ:
        for i in range(count):
            out[i] = a[i] == b[i]
    elif code == Code.WHERE:
        for i in range(count):
            first, second = b[i], c[i]
            out[i] = first if a[i] != 0 else second
    elif code == Code.ADDCMUL:
        for i in range(count):
            out[i] = a[i] + b[i] * c[i]
    elif code == Code.ACCUMULATE:
        for i in range(count):
            out[i] += b[i] * c[i]
    elif code == Code.SCALE:
        for i in range(count):
            out[i] *= b[i]
    elif code == Code.TANH_SLOPE:
        for i in range(count):
            out[i] = a[i] * (F(1) - b[i] * b[i])
    elif code == Code.SQRT:
        for i in range(count):
            out[i] = math.sqrt(a[i])
    elif code == Code.EXP:
        for i in range(count):
            # At either end of float32's range, a last factor reaches what the exponent's bits cannot.
            shift = F(-32) if a[i] < F(-80) else F(2) if a[i] > F(80) else F(0)
            last = F(math.exp(-32)) if a[i] < F(-80) else F(math.exp(2)) if a[i] > F(80) else F(1)
            scale, rest = _power_parts(a[i] - shift)
            out[i] = (scale + scale * rest) * (F(0) if a[i] < F(-104) else last)
    elif code == Code.EXPM1:
        for i in range(count):
            scale, rest = _power_parts(a[i] - F(2) if a[i] > F(80) else a[i])
            out[i] = (scale * rest + (scale - F(1))) * (F(math.exp(2)) if a[i] > F(80) else F(1))
    elif code == Code.ERF:
        for i in range(count):
            out[i] = _erf(a[i])
    elif code == Code.TANH:
        for i in range(count):
            scale, rest = _power_parts(F(2) * a[i])
            rise = scale * rest + (scale - F(1))
            out[i] = rise / (rise + F(2))
    elif code == Code.COPYSIGN:
        for i in range(count):
            out[i] = math.copysign(a[i], b[i])
    else:
        for i in range(count):
            if code == Code.LOG:
                out[i] = np.log(a[i])
            else:
                out[i] = np.log1p(a[i]) if code == Code.LOG1P else a[i] ** b[i]


@njit(cache=True, **OPTIONS)
def run(tape: Array, bases: Array) -> bool:
    """False if an index was out of its range."""
    for number in range(len(tape)):
        row = tape[number]
        code, sizes = row[0], row[SIZES:]
        out, a, b, c = (
            bases[row[1]] + row[2],
            bases[row[3]] + row[4],
            bases[row[5]] + row[6],
            bases[row[7]] + row[8],
        )
        if code >= Code.ADD:
            _map(code, floats(out), floats(a), floats(b), floats(c), sizes[0])
        elif code == Code.COPY:
            _copy(out, a, sizes)
        elif code == Code.PRODUCT:
            _product(out, a, b, c, sizes)
        elif code == Code.SUM:
            _sum(out, a, sizes[0], sizes[1], sizes[2])
        elif code == Code.WHERE_INT:
            for index in range(sizes[0]):
                longs(out)[index] = longs(b if floats(a)[index] else c)[index]
        elif not _select(code, out, a, b, sizes):
            return False
    return True
