"""Square 3 * row + column is that bit, and that move."""

from rlplug import Array
from rlplug.kit import kernel
from rlplug_search.games.bits import OTHER, OWN, end_turn, list_bits, pick_bit, stone_planes
from rlplug_search.games.bits import load as load

BOARD = 0o777
LINES = (0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)


@kernel
def play(state: Array, move: int) -> tuple[float, int, int]:
    own, has_won = state[OWN] | 1 << move, False
    for line in LINES:
        has_won |= own & line == line
    return end_turn(state, own, state[OTHER], has_won or own | state[OTHER] == BOARD, int(has_won))


@kernel
def moves(state: Array, out: Array) -> int:
    return list_bits(BOARD ^ state[OWN] ^ state[OTHER], out)


@kernel
def pick(state: Array, random: Array) -> int:
    return pick_bit(BOARD ^ state[OWN] ^ state[OTHER], random)


@kernel
def planes(state: Array, out: Array) -> None:
    stone_planes(state, out, 3, 3, 3, 1)
