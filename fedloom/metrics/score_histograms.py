"""Histograms of a binary classifier's margin, and the AUROC that they give."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest

import numpy as np

from fedloom.metrics.counts import MIN_RELEASED_SAMPLES, OVERALL, SCORE_NAMES, Counts
from fedloom.tensors.weights import Array

SCORE_BINS = 256

_KERNEL_VARIANCE_FACTOR = 1.25
"""Calibrated on normal scores and the heart disease data. A larger value lowers the AUROC of a small test set."""
_BIN_EDGES = np.sinh(np.linspace(-6, 6, SCORE_BINS + 1)) / 4
_BIN_CENTRES = (_BIN_EDGES[:-1] + _BIN_EDGES[1:]) / 2


def bin_margins(margins: Array) -> Array:
    """Return histogram bin indices. Bins are narrow near 0, where margins lie early in training, and widen to ±50."""
    positions = np.arcsinh(4 * np.nan_to_num(margins.astype(np.float64)).clip(-1e3, 1e3)) / 12 + 0.5
    bins: Array = (positions * SCORE_BINS).clip(0, SCORE_BINS - 1).astype(np.int64)
    return bins


def compute_auroc(all_counts: Iterable[Counts]) -> float | None:
    """Estimate AUROC from the sum of the histograms. A positive and a negative sample in one bin count as half."""
    histograms = list(map(_estimate_histograms, all_counts))
    negatives, positives = (
        [sum(column) for column in zip_longest(*(pair[label] for pair in histograms), fillvalue=0)] for label in (0, 1)
    )
    bins = zip(positives, negatives, accumulate(negatives), strict=True)
    wins = sum(
        positive_count * (cumulative_negatives - tied_negatives / 2)
        for positive_count, tied_negatives, cumulative_negatives in bins
    )
    pair_count = sum(positives) * sum(negatives)
    return min(wins / pair_count, 1.0) if pair_count else None


def _estimate_histograms(counts: Counts) -> list[Sequence[float]]:
    """Return both classes' histograms. In rounded counts, each group of samples is spread around its mean score.

    Rounded counts with only one class give none: pairing that class with other sites' samples alone inflates AUROC.
    """
    histograms = [counts.get(name, ()) for name in SCORE_NAMES]
    if OVERALL not in counts or len(histograms[0]) != SCORE_BINS:
        return list(histograms)
    return list(map(_spread_groups, histograms)) if all(map(any, histograms)) else [(), ()]


def _spread_groups(histogram: Sequence[int]) -> Sequence[float]:
    """Restore the variance within groups, without which the classes overlap too little and AUROC is too high.

    The kernel is logistic. Its variance is proportional to that between the groups, divided by their number.
    """
    occupied_bins = np.flatnonzero(all_weights := np.array(histogram, np.float64))
    group_count = all_weights.sum() / MIN_RELEASED_SAMPLES
    if len(occupied_bins) < 2 or group_count < 2:
        return histogram
    weights, centres = all_weights[occupied_bins], _BIN_CENTRES[occupied_bins]
    variance = np.average((centres - np.average(centres, weights=weights)) ** 2, weights=weights)
    deviation = math.sqrt(_KERNEL_VARIANCE_FACTOR * variance / (group_count - 1))
    cumulative = np.tanh((_BIN_EDGES[1:-1] - centres[:, None]) * (math.pi / math.sqrt(12) / deviation))
    fractions = np.diff(cumulative, prepend=-1, append=1).clip(0) / 2
    spread_histogram: list[float] = (weights @ fractions).tolist()
    return spread_histogram
