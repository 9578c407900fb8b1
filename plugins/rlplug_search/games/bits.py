"""What compiled rules share. A state is an array of int64, which begins with these words."""

from numba import types
from numba.extending import intrinsic

from rlplug import Array
from rlplug.kit import inner, kernel, uniform

PLAYER, RESULT = 0, 1
"""Who is to move or, once it is over, -1 less who would be; and then the first player's result."""
OWN, OTHER = 2, 3
"""In a game on bitboards: the stones of the player to move, and those of the other."""


@intrinsic
def count_bits(context, bits):  # type: ignore[no-untyped-def]
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ctpop(values[0])


@inner
def lowest_bit(bits: int) -> int:
    return count_bits((bits & -bits) - 1)  # type: ignore[call-arg]


@inner
def list_bits(bits: int, out: Array) -> int:
    count = 0
    while bits:
        out[count], count, bits = lowest_bit(bits), count + 1, bits & (bits - 1)
    return count


@inner
def pick_bit(bits: int, random: Array) -> int:
    for _ in range(int(uniform(random) * count_bits(bits))):  # type: ignore[call-arg]
        bits &= bits - 1
    return lowest_bit(bits)


@inner
def end_turn(state: Array, own: int, other: int, is_over: bool, result: int) -> tuple[float, int, int]:
    """Takes the mover's view, and gives what `play` must."""
    state[OWN], state[OTHER] = other, own
    state[RESULT] = result * (1 - 2 * state[PLAYER]) if is_over else 0
    state[PLAYER] = state[PLAYER] - 2 if is_over else 1 - state[PLAYER]
    return float(state[RESULT]), state[PLAYER], 0


@inner
def stone_planes(state: Array, out: Array, rows: int, columns: int, row_step: int, column_step: int) -> None:
    """The stones of the player to move, those of the other, and ones, which show where the board ends."""
    points = rows * columns
    for point in range(points):
        bit = point // columns * row_step + point % columns * column_step
        out[point], out[points + point] = state[OWN] >> bit & 1, state[OTHER] >> bit & 1
        out[2 * points + point] = 1


@kernel
def load(state: Array, roots: Array, tree: int) -> int:
    for word in range(len(state)):
        state[word] = roots[tree, word]
    return state[PLAYER]
