"""Square 8 * row + column is that bit, and that move. A player with no other move must pass."""

from rlplug import Array
from rlplug.kit import inner, kernel
from rlplug_search.games.bits import OTHER, OWN, count_bits, end_turn, list_bits, pick_bit, stone_planes
from rlplug_search.games.bits import load as load

PASS = 64
LEGAL = 4
"""The word that holds the squares which the player to move may take."""
# For each direction, the squares that can lie inside a line. They keep a shift from wrapping around.
DIRECTIONS = (
    (1, 0x7E7E7E7E7E7E7E7E),
    (8, 0x00FFFFFFFFFFFF00),
    (7, 0x007E7E7E7E7E7E00),
    (9, 0x007E7E7E7E7E7E00),
)


@inner
def _runs(starts: int, inside: int, step: int) -> tuple[int, int]:
    """The unbroken runs of `inside` that begin next to `starts`, upwards and downwards."""
    up, down = inside & starts << step, inside & (starts >> 1 & 2**63 - 1) >> step - 1
    for _ in range(5):
        up, down = up | inside & up << step, down | inside & down >> step
    return up, down


@inner
def _legal(own: int, other: int) -> int:
    ends = 0
    for step, inside in DIRECTIONS:
        up, down = _runs(own, other & inside, step)
        ends |= up << step | down >> step
    return ends & ~(own | other)


@kernel
def play(state: Array, move: int) -> tuple[float, int, int]:
    own, other = state[OWN], state[OTHER]
    if move != PASS:
        flipped = 0
        for step, inside in DIRECTIONS:
            up, down = _runs(1 << move, other & inside, step)
            flipped |= (up if up << step & own else 0) | (down if down >> step & own else 0)
        own, other = own | flipped | 1 << move, other ^ flipped
    state[LEGAL] = _legal(other, own)
    lead = count_bits(own) - count_bits(other)  # type: ignore[call-arg]
    return end_turn(state, own, other, not (state[LEGAL] or _legal(own, other)), (lead > 0) - (lead < 0))


@kernel
def moves(state: Array, out: Array) -> int:
    out[0] = PASS
    return max(list_bits(state[LEGAL], out), 1)


@kernel
def pick(state: Array, random: Array) -> int:
    return pick_bit(state[LEGAL], random) if state[LEGAL] else PASS


@kernel
def planes(state: Array, out: Array) -> None:
    stone_planes(state, out, 8, 8, 8, 1)
