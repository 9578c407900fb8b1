"""Shrinks and stacks screens. ale-py's own resizing takes up to a third of each step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit

from rlplug import Array

LEAST_SHARE = 4  # screens, since waking a thread takes as long as shrinking one


class Stacker:
    """Area averaging, as OpenCV's INTER_AREA, into stacks [environments, size, size, frames]."""

    def __init__(self, height: int, width: int, size: int, frames: int, threads: int = 1) -> None:
        self.shape, self._threads = (size, size, frames), threads
        self._pool = ThreadPoolExecutor(threads, "screens")
        self._taps = (*_taps(height, size), *_taps(width, size))

    def blank(self, count: int) -> Array:
        return np.zeros((count, *self.shape), np.uint8)

    def push(self, stacks: Array, screens: Array) -> Array:
        """New stacks that end in `screens` [environments, height, width], and lack the oldest frame."""
        pushed, parts = np.empty_like(stacks), min(self._threads, len(stacks) // LEAST_SHARE) or 1
        shares = [slice(len(stacks) * it // parts, len(stacks) * (it + 1) // parts) for it in range(parts)]
        first, *others = ((screens[rows], stacks[rows], pushed[rows], *self._taps) for rows in shares)
        futures = [self._pool.submit(_push, *share) for share in others]
        _push(*first)
        for future in futures:
            future.result()
        return pushed

    def close(self) -> None:
        self._pool.shutdown()


def _taps(source: int, target: int) -> tuple[Array, Array]:
    """For each target pixel, the first source pixel under it, and the shares of that and the next ones."""
    edges = np.arange(target + 1) * source / target
    count = int((np.ceil(edges[1:]) - np.floor(edges[:-1])).max())
    starts = np.minimum(edges[:-1].astype(np.int64), source - count)
    pixels = starts[:, None] + np.arange(count)
    overlaps = np.minimum(pixels + 1, edges[1:, None]) - np.maximum(pixels, edges[:-1, None])
    return starts, (overlaps.clip(0) * target / source).astype(np.float32)


@njit(cache=True, nogil=True)
def _push(
    screens: Array, before: Array, stacks: Array, tops: Array, row_shares: Array, lefts: Array, shares: Array
) -> None:
    size, width, newest = len(tops), screens.shape[2], stacks.shape[3] - 1
    # Both passes add up whole lines, which vector instructions can do, with a transposition in between.
    line, across = np.empty(width, np.float32), np.empty((width, size), np.float32)
    column = np.empty(size, np.float32)
    for env in range(len(screens)):
        old, new = before[env].reshape(-1)[1:], stacks[env].reshape(-1)
        for index in range(len(old)):  # frames are last, so this moves each down by one
            new[index] = old[index]
        for y in range(size):
            line[:] = 0
            for tap in range(row_shares.shape[1]):
                source, share = screens[env, tops[y] + tap], row_shares[y, tap]
                for x in range(width):
                    line[x] += share * np.float32(source[x])
            for x in range(width):
                across[x, y] = line[x]
        for x in range(size):
            column[:] = 0.5
            for tap in range(shares.shape[1]):
                source_column, share = across[lefts[x] + tap], shares[x, tap]
                for y in range(size):
                    column[y] += share * source_column[y]
            for y in range(size):
                stacks[env, y, x, newest] = np.uint8(column[y])
