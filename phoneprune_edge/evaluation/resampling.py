"""Resampling statistics over clips: the percentile bootstrap and the permutation test."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from phoneprune_edge.results.record import ConfidenceInterval

Counts = NDArray[np.int64]  # one for each clip

SIGNIFICANCE_LEVEL = 0.005  # of each test that can fail a model
_BOOTSTRAP_SAMPLE_COUNT = 2000
_PERMUTATION_COUNT = 10_000


def bootstrap_mean_ratio(test_sets: Sequence[tuple[Counts, Counts]]) -> ConfidenceInterval:
    """Return the mean over `test_sets` of sum(numerators) ÷ sum(denominators).

    A set's numerators and denominators are resampled on the same clips, and sets independently.
    """
    rng = np.random.default_rng(0)
    ratios = np.full((len(test_sets), _BOOTSTRAP_SAMPLE_COUNT), np.nan)
    for set_ratios, (numerators, denominators) in zip(ratios, test_sets, strict=True):
        for sample_index in range(_BOOTSTRAP_SAMPLE_COUNT):
            indices = rng.integers(len(numerators), size=len(numerators))
            if denominator := denominators[indices].sum():
                set_ratios[sample_index] = numerators[indices].sum() / denominator
    low, high = np.nanpercentile(ratios.mean(axis=0), [2.5, 97.5])
    value = np.mean(
        [numerators.sum() / denominators.sum() for numerators, denominators in test_sets]
    )
    return ConfidenceInterval(float(value), float(low), float(high))


def compute_permutation_p_value(differences: NDArray[np.float64]) -> float:
    """Return the one-sided p-value of a paired permutation test for a positive sum.

    Unlike a percentile bootstrap, it keeps its significance level on few clips.
    """
    is_flipped = np.random.default_rng(0).random((_PERMUTATION_COUNT, len(differences))) < 0.5
    return float(np.mean(is_flipped @ differences <= 0))
