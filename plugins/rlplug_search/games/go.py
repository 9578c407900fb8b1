"""Go with area scoring and no suicide. Move size * row + column counts from A1, and the last one passes.

A game ends with two passes, or after twice as many moves as the board has points. Each group keeps the
count, sum and sum of squares of its stones' empty neighbours, which show at once if these are all one
point. The board has a border, so that every point has four neighbours.
"""

import numpy as np

from rlplug import Array
from rlplug.kit import inner, kernel, scramble, uniform
from rlplug_search.games.bits import PLAYER, RESULT
from rlplug_search.games.bits import load as load

SIZE, HALF_KOMI, FORBIDS_REPEATS, HISTORY, PLY, PASSES, EMPTIES, HASH, CHANGES, POINTS = range(2, 12)
# Each point's words. Those from STONES to GROUP_HASH count only at the head of a group.
COLOUR, HEAD, NEXT, STONES, LIBERTIES, SUM, SQUARES, GROUP_HASH, EVER, LISTED_AT, LISTED = range(
    POINTS, POINTS + 11
)
STRIDE = 11
EMPTY, BORDER = 2, 3  # after the players' own colours


def start(size: int, komi: float, forbids_repeats: bool, history: int) -> Array:
    """After the points come three records: each ply's hash, its count of changes, and the changes."""
    plies, row = 2 * size**2, STRIDE * (size + 1)
    state = np.zeros(POINTS + row * (size + 2) + 2 * (plies + 1) + 2 * plies, np.int64)
    state[[SIZE, HALF_KOMI, FORBIDS_REPEATS, HISTORY]] = size, 2 * komi, forbids_repeats, history
    state[COLOUR : POINTS + row * (size + 2) : STRIDE] = BORDER
    for move in range(size**2):
        _vacate(state, point_of(state, move))
    return state


@inner
def point_of(state: Array, move: int) -> int:
    """A point is its offset in the state."""
    return STRIDE * (move + move // state[SIZE] + state[SIZE] + 2)


@inner
def _move_of(state: Array, point: int) -> int:
    index = point // STRIDE - state[SIZE] - 2
    return index - index // (state[SIZE] + 1)


@inner
def _around(state: Array, point: int) -> tuple[int, int, int, int]:
    row = STRIDE * (state[SIZE] + 1)
    return point - row, point - STRIDE, point + STRIDE, point + row


@inner
def _records(state: Array) -> tuple[int, int, int]:
    hashes, length = POINTS + STRIDE * (state[SIZE] + 1) * (state[SIZE] + 2), 2 * state[SIZE] ** 2 + 1
    return hashes, hashes + length, hashes + 2 * length


@inner
def _vacate(state: Array, point: int) -> None:
    state[point + COLOUR], state[point + LISTED_AT] = EMPTY, state[EMPTIES]
    state[STRIDE * state[EMPTIES] + LISTED] = point
    state[EMPTIES] += 1


@inner
def _add_liberty(state: Array, head: int, point: int, change: int) -> None:
    state[head + LIBERTIES] += change
    state[head + SUM] += change * point
    state[head + SQUARES] += change * point * point


@inner
def _record_change(state: Array, point: int, colour: int) -> None:
    state[_records(state)[2] + state[CHANGES]] = 2 * point + colour
    state[CHANGES] += 1
    state[HASH] ^= scramble(2 * point + colour)


@inner
def _has_been(state: Array, board_hash: int, first_ply: int) -> bool:
    hashes, found = _records(state)[0], False
    for ply in range(max(first_ply, 0), state[PLY]):
        found |= state[hashes + ply] == board_hash
    return found


@inner
def _is_legal(state: Array, point: int) -> bool:
    """For an empty point."""
    colour, breathes = state[PLAYER], False
    after, taken = state[HASH] ^ scramble(2 * point + colour), (0, 0, 0)
    for other in _around(state, point):
        if state[other + COLOUR] < EMPTY:
            head = state[other + HEAD]
            is_in_atari = state[head + LIBERTIES] * state[head + SQUARES] == state[head + SUM] ** 2
            is_own = state[other + COLOUR] == colour
            breathes |= is_in_atari != is_own
            if is_in_atari and not is_own and head != taken[0] and head != taken[1] and head != taken[2]:
                after, taken = after ^ state[head + GROUP_HASH], (head, taken[0], taken[1])
        else:
            breathes |= state[other + COLOUR] == EMPTY
    if not breathes or not state[point + EVER] >> colour & 1:  # a stone that was never there repeats nothing
        return breathes
    return not _has_been(state, after, 0 if state[FORBIDS_REPEATS] else state[PLY] - 1)


@inner
def _join(state: Array, head: int, other: int) -> None:
    if state[head + STONES] < state[other + STONES]:
        head, other = other, head
    stone = other
    for _ in range(state[other + STONES]):
        state[stone + HEAD], stone = head, state[stone + NEXT]
    state[head + NEXT], state[other + NEXT] = state[other + NEXT], state[head + NEXT]
    for word in range(STONES, GROUP_HASH):
        state[head + word] += state[other + word]
    state[head + GROUP_HASH] ^= state[other + GROUP_HASH]


@inner
def _capture(state: Array, head: int) -> None:
    colour, stone = state[head + COLOUR], head
    for _ in range(state[head + STONES]):
        _vacate(state, stone)
        _record_change(state, stone, colour)
        for other in _around(state, stone):
            if state[other + COLOUR] == 1 - colour:
                _add_liberty(state, state[other + HEAD], stone, 1)
        stone = state[stone + NEXT]


@inner
def _place(state: Array, point: int, colour: int) -> None:
    state[EMPTIES] -= 1
    last, place = state[STRIDE * state[EMPTIES] + LISTED], state[point + LISTED_AT]
    state[STRIDE * place + LISTED], state[last + LISTED_AT] = last, place
    state[point + COLOUR], state[point + HEAD], state[point + NEXT] = colour, point, point
    state[point + STONES], state[point + LIBERTIES], state[point + SUM], state[point + SQUARES] = 1, 0, 0, 0
    state[point + GROUP_HASH] = scramble(2 * point + colour)
    state[point + EVER] |= 1 << colour
    _record_change(state, point, colour)
    for other in _around(state, point):
        if state[other + COLOUR] == EMPTY:
            _add_liberty(state, point, other, 1)
        elif state[other + COLOUR] < EMPTY:
            _add_liberty(state, state[other + HEAD], point, -1)
    for other in _around(state, point):
        if state[other + COLOUR] == colour and state[other + HEAD] != state[point + HEAD]:
            _join(state, state[point + HEAD], state[other + HEAD])
        elif state[other + COLOUR] == 1 - colour and state[state[other + HEAD] + LIBERTIES] == 0:
            _capture(state, state[other + HEAD])


@kernel
def half_lead(state: Array) -> int:
    """Twice Black's lead: stones, and empty regions that touch one colour only, less the komi."""
    lead = 0
    for move in range(state[SIZE] ** 2):
        point = point_of(state, move)
        if state[point + COLOUR] == EMPTY:
            state[point + NEXT] = -1  # not yet reached. The word then links the points that are still to do.
        else:
            lead += 1 - 2 * state[point + COLOUR]
    for index in range(state[EMPTIES]):
        point, area, touches = state[STRIDE * index + LISTED], 0, 0
        if state[point + NEXT] >= 0:
            continue
        state[point + NEXT] = 0
        while point:
            area, to_do = area + 1, state[point + NEXT]
            for other in _around(state, point):
                touches |= 1 << state[other + COLOUR]
                if state[other + COLOUR] == EMPTY and state[other + NEXT] < 0:
                    state[other + NEXT], to_do = to_do, other
            point = to_do
        lead += area * ((touches & 1) - (touches >> 1 & 1))
    return 2 * lead - state[HALF_KOMI]


@kernel
def play(state: Array, move: int) -> tuple[float, int, int]:
    colour, is_drawn = state[PLAYER], False
    state[PASSES] += 1
    if move != state[SIZE] ** 2:
        point, state[PASSES] = point_of(state, move), 0
        may_repeat = state[point + EVER] >> colour & 1 and not state[FORBIDS_REPEATS]
        _place(state, point, colour)
        is_drawn = may_repeat and _has_been(state, state[HASH], 0)
    state[PLY] += 1
    hashes, counts, _ = _records(state)
    state[hashes + state[PLY]], state[counts + state[PLY]] = state[HASH], state[CHANGES]
    state[PLAYER] = 1 - colour
    if is_drawn or state[PASSES] == 2 or state[PLY] == 2 * state[SIZE] ** 2:
        lead = 0 if is_drawn else half_lead(state)
        state[PLAYER], state[RESULT] = colour - 2, (lead > 0) - (lead < 0)
    return float(state[RESULT]), state[PLAYER], 0


@kernel
def moves(state: Array, out: Array) -> int:
    count = 0
    for move in range(state[SIZE] ** 2):
        point = point_of(state, move)
        if state[point + COLOUR] == EMPTY and _is_legal(state, point):
            out[count], count = move, count + 1
    out[count] = state[SIZE] ** 2
    return count + 1


@kernel
def pick(state: Array, random: Array) -> int:
    """Any legal move, the pass included, with equal chances."""
    while True:
        index = int(uniform(random) * (state[EMPTIES] + 1))
        if index == state[EMPTIES]:
            return state[SIZE] ** 2
        if _is_legal(state, state[STRIDE * index + LISTED]):
            return _move_of(state, state[STRIDE * index + LISTED])


@kernel
def planes(state: Array, out: Array) -> None:
    """Own and other stones on each of the latest boards, and then ones if Black is to move."""
    area, own = state[SIZE] ** 2, state[PLY] & 1
    _, counts, changes = _records(state)
    for move in range(area):
        colour = state[point_of(state, move) + COLOUR]
        out[move], out[area + move] = colour == own, colour == 1 - own
        out[2 * area * state[HISTORY] + move] = 1 - own
    for age in range(1, state[HISTORY]):
        first, ply = 2 * area * age, state[PLY] - age
        for index in range(first, first + 2 * area):
            out[index] = out[index - 2 * area]
        for index in range(state[counts + max(ply, 0)], state[counts + max(ply + 1, 0)]):
            change = state[changes + index]
            place = first + area * (change & 1 ^ own) + _move_of(state, change >> 1)
            out[place] = 1 - out[place]
