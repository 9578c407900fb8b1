"""Interquartile means with stratified bootstrap intervals, as in Agarwal et al. (2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 2000
Floats = NDArray[np.float64]


class Estimate(NamedTuple):
    value: float
    low: float | None
    """Of the 95% interval, which one seed cannot give."""
    high: float | None


def interquartile_mean(scores: Floats, weights: Floats) -> Floats:
    """Over the last axis: the mean of the middle half of the weight, of which a score may have a part."""
    order = scores.argsort(-1)
    ends = (weights / weights.sum())[order].cumsum(-1).clip(0.25, 0.75)
    return 2 * (np.take_along_axis(scores, order, -1) * np.diff(ends, prepend=0.25)).sum(-1)


def estimate(tasks: Sequence[ArrayLike]) -> Estimate:
    """Each task has the scores of its seeds, and weighs the same. Seeds are resampled within their task."""
    strata, rng = [np.asarray(scores, float) for scores in tasks], np.random.default_rng(0)
    weights = np.concatenate([np.full(len(scores), 1 / len(scores)) for scores in strata])
    value = float(interquartile_mean(np.concatenate(strata), weights))
    if min(map(len, strata)) < 2:
        return Estimate(value, None, None)
    resampled = np.hstack([rng.choice(scores, (RESAMPLES, len(scores))) for scores in strata])
    low, high = np.percentile(interquartile_mean(resampled, weights), [2.5, 97.5])
    return Estimate(value, float(low), float(high))


def band(curves: Floats) -> tuple[Floats, Floats]:
    """The 95% bootstrap interval of the mean of [seeds, points]."""
    seeds = len(curves)
    counts = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES // 4)
    low, high = np.percentile(counts @ curves / seeds, [2.5, 97.5], axis=0)
    return low, high
