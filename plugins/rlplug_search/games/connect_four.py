"""A move is a column. Bit 7 * column + row counts rows from the bottom, and leaves a gap above each."""

from rlplug import Array
from rlplug.kit import kernel, uniform
from rlplug_search.games.bits import OTHER, OWN, end_turn, stone_planes
from rlplug_search.games.bits import load as load

BOARD = sum(0b111111 << 7 * column for column in range(7))


@kernel
def play(state: Array, move: int) -> tuple[float, int, int]:
    taken = state[OWN] | state[OTHER]
    taken |= taken + (1 << 7 * move)
    own, fours = taken ^ state[OTHER], 0
    for step in (1, 6, 7, 8):
        pairs = own & own >> step
        fours |= pairs & pairs >> 2 * step
    return end_turn(state, own, state[OTHER], fours != 0 or taken == BOARD, int(fours != 0))


@kernel
def moves(state: Array, out: Array) -> int:
    count = 0
    for column in range(7):
        out[count] = column
        count += ~(state[OWN] | state[OTHER]) >> (7 * column + 5) & 1
    return count


@kernel
def pick(state: Array, random: Array) -> int:
    while True:
        column = int(uniform(random) * 7)
        if not (state[OWN] | state[OTHER]) >> (7 * column + 5) & 1:
            return column


@kernel
def planes(state: Array, out: Array) -> None:
    stone_planes(state, out, 6, 7, 1, 7)
