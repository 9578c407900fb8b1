"""What numba kernels share: their options, and random numbers whose state is one integer."""

import numpy as np
from numba import njit
from numba.extending import register_jitable

from rlplug.contracts.spaces import Array

# Reference counts, and copying tuples of arrays at each call, would cost far more than the arithmetic.
# Such code cannot allocate.
OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = njit(cache=True, **OPTIONS)
# Only for other compiled code to call. Wrappers for Python would take most of the time to compile.
inner = register_jitable(**OPTIONS)


def generator(seed: int) -> Array:
    return np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)


@inner
def scramble(number: int) -> int:
    """The output function of SplitMix64."""
    mixed = np.uint64(number)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(mixed ^ (mixed >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def uniform(state: Array) -> float:
    """From 0 up to 1."""
    state[0] = np.int64(np.uint64(state[0]) + np.uint64(0x9E3779B97F4A7C15))
    return float((scramble(state[0]) >> 11) & (2**53 - 1)) / 2.0**53
