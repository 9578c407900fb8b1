"""How observations are kept. Transitions are numbered from 0 in the order that they arrived.

With `stride` environments, the transition after number `n` in the same environment is `n + stride`.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from rlplug import Array

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

BLOCK_BYTES = 2**26


def write_ring(ring: Any, first: int, rows: Any) -> None:
    """Writes consecutive rows into an array or a tensor that wraps around."""
    start = first % len(ring)
    if isinstance(ring, Tensor):
        rows = torch.as_tensor(rows).to(ring.device, non_blocking=True)
    if start + len(rows) <= len(ring):
        ring[start : start + len(rows)] = rows
    else:
        room = len(ring) - start
        ring[start:] = rows[:room]
        write_ring(ring, 0, rows[room:])


def as_blocks(name: str, ring: Tensor, count: int) -> dict[str, Tensor]:
    """Views of a ring into which `count` rows have been written. A name changes whenever its rows do."""
    size, blocks = max(BLOCK_BYTES // ring[0].nbytes, 1), {}
    for start in range(0, min(count, len(ring)), size):
        rows = ring[start : min(start + size, count)]
        lap = (count - 1 - start) // len(ring) * len(ring)
        blocks[f"block:{name} to {min(lap + start + len(rows), count)}"] = rows
    return blocks


def from_blocks(ring: Tensor, blocks: dict[str, Tensor]) -> None:
    start = 0
    for rows in blocks.values():
        ring[start : start + len(rows)] = rows
        start += len(rows)


def _for_writing(ring: Tensor) -> Any:
    """NumPy writes a few rows in a quarter of torch's time."""
    return ring.numpy() if ring.is_cpu else ring


class PairColumn:
    """Keeps the observations before and after each step. Vectors are too small to be worth sharing."""

    def __init__(self, shape: tuple[int, ...], capacity: int, allocate: Allocate) -> None:
        self.before, self.after = (allocate((capacity, *shape), torch.float32) for _ in range(2))
        self._rings = _for_writing(self.before), _for_writing(self.after)

    def write(self, first: int, before: Array, after: Array, follows_end: Array) -> None:
        """Takes observations [environments, time, ...], of which the earliest has number `first`."""
        for ring, rows in zip(self._rings, (before, after), strict=True):
            write_ring(ring, first, rows.swapaxes(0, 1).reshape(-1, rows.shape[-1]))

    def read(self, numbers: Array, is_after: bool, out: Tensor) -> None:
        if out.is_cpu:
            ring = self._rings[is_after]
            ring.take(numbers % len(ring), 0, out.numpy(), "clip")  # which, unlike "raise", needs no buffer
            return
        slots = torch.from_numpy(numbers % len(self.before)).to(out.device, non_blocking=True)
        torch.index_select(self.after if is_after else self.before, 0, slots, out=out)

    def state_dict(self, name: str, count: int) -> dict[str, Any]:
        return {side: as_blocks(f"{name} {side}", getattr(self, side), count) for side in ("before", "after")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from_blocks(self.before, state["before"])
        from_blocks(self.after, state["after"])


class FrameColumn:
    """Keeps only the one new frame that each step shows, and the whole first observation of an episode."""

    def __init__(
        self, shape: tuple[int, ...], stack: int, capacity: int, stride: int, allocate: Allocate
    ) -> None:
        height, width, channels = shape
        self.stack, self.stride, self.depth = stack, stride, channels // stack
        # The oldest transition still needs the frames before it.
        self.frames = allocate((capacity + stack * stride, height, width, self.depth), torch.uint8)
        self.ages = np.zeros(len(self.frames), np.uint8)
        """Steps since the episode's first observation, counted no further than `stack`."""
        self.firsts: dict[int, Tensor] = {}
        self.latest = np.zeros((stride, *shape), np.uint8)
        self._ring = _for_writing(self.frames)

    def write(self, first: int, before: Array, after: Array, follows_end: Array) -> None:
        if first == 0:
            self.firsts.clear()
        for t in range(before.shape[1]):
            number = first + t * self.stride
            previous = self.ages.take(np.arange(number - self.stride, number), mode="wrap")
            ages = np.minimum(previous + 1, self.stack)
            for env in follows_end[:, t].nonzero()[0].tolist() if number else range(self.stride):
                # After a lost life the screens go on as if nothing had ended.
                shown = after[env, t - 1] if t else self.latest[env]
                if number == 0 or not np.array_equal(before[env, t], shown):
                    self.firsts[number + env] = torch.tensor(before[env, t], device=self.frames.device)
                    ages[env] = 0
            write_ring(self.ages, number, ages)
            write_ring(self._ring, number, after[:, t, ..., -self.depth :])
        self.latest[:] = after[:, -1]
        while self.firsts and (oldest := next(iter(self.firsts))) < number - len(self.frames):
            del self.firsts[oldest]

    def read(self, numbers: Array, is_after: bool, out: Tensor) -> None:
        back = np.arange(self.stack, 0, -1) - is_after
        slots = (numbers[:, None] - back * self.stride) % len(self.frames)
        if out.device.type == "cpu":
            _interleave(self.frames.numpy(), slots, out.numpy())
        else:
            out.copy_(
                self.frames[torch.from_numpy(slots).to(out.device, non_blocking=True)]
                .movedim(1, 3)
                .flatten(3)
            )
        ages = self.ages[numbers % len(self.ages)].astype(np.int64)
        for row in (ages + is_after < self.stack).nonzero()[0].tolist():
            shifted = self.firsts[numbers[row] - ages[row] * self.stride][
                ..., (ages[row] + is_after) * self.depth :
            ]
            out[row, ..., : shifted.shape[-1]] = shifted

    def state_dict(self, name: str, count: int) -> dict[str, Any]:
        return {
            "frames": as_blocks(name, self.frames, count),
            "ages": torch.tensor(self.ages),
            "firsts": dict(self.firsts),
            "latest": torch.tensor(self.latest),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from_blocks(self.frames, state["frames"])
        self.ages[:] = state["ages"].numpy()
        self.firsts = {number: first.to(self.frames.device) for number, first in state["firsts"].items()}
        self.latest[:] = state["latest"].numpy()


@njit(cache=True)
def _interleave(frames: Array, slots: Array, out: Array) -> None:
    """Gathers frames into the channels of `out`. NumPy takes four times as long over such a strided copy."""
    rows, stack = slots.shape
    depth = frames.shape[-1]
    for row in range(rows):
        target = out[row].reshape(-1)
        if stack == 4 and depth == 1:  # constant strides let the compiler use vector instructions
            a, b = frames[slots[row, 0]].reshape(-1), frames[slots[row, 1]].reshape(-1)
            c, d = frames[slots[row, 2]].reshape(-1), frames[slots[row, 3]].reshape(-1)
            for pixel in range(len(a)):
                target[4 * pixel], target[4 * pixel + 1] = a[pixel], b[pixel]
                target[4 * pixel + 2], target[4 * pixel + 3] = c[pixel], d[pixel]
        elif stack == 1:
            target[:] = frames[slots[row, 0]].reshape(-1)
        else:
            for position in range(stack):
                out[row, :, :, position * depth : (position + 1) * depth] = frames[slots[row, position]]


def observation_bytes(shape: tuple[int, ...], is_image: bool, stack: int) -> int:
    """For one transition, leaving out the first observations of episodes."""
    return prod(shape) // stack if is_image else 2 * 4 * prod(shape)
