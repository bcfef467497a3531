"""Statistical disclosure control: the counts that an organisation may release about its held-out samples.

A job's proposer chooses the model, and so every sample's outcome as a function of its features. Each rule here must
therefore hold for arbitrary outcomes. `docs/results.md` states the rules and what they still reveal.
"""

import math
from itertools import pairwise

import numpy as np

from fedloom.metrics.counts import MIN_RELEASED_SAMPLES, OVERALL, SCORE_NAMES, SUM_PREFIX, encode_sum
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.metrics.score_histograms import SCORE_BINS, bin_margins
from fedloom.tensors.weights import Array

_UNIT = MIN_RELEASED_SAMPLES
_CLIP_MARGIN_WIDTHS = 3
"""How far beyond a run of scores, in its widths, a group is clipped. A smaller value inflates a small site's AUROC."""
_MAX_VALUE = 1e100
"""Values are limited to this magnitude, so that no sum or square overflows."""


def compute_releasable_counts(outcomes: SampleOutcomes, class_count: int) -> dict[str, list[int]]:
    """Return counts in which no cell, and no difference of cells, describes fewer than `MIN_RELEASED_SAMPLES` samples.

    Every sample count is a multiple of that number, and a smaller test set has no counts at all.
    """
    if len(outcomes.labels) < _UNIT:
        return {}
    # A text has many predictions. Counting in units of the longest text limits each sample's contribution to 1.
    max_predictions = max(int(outcomes.total.max()), 1)
    correct, total = (
        np.bincount(outcomes.labels, column, class_count) / max_predictions
        for column in (outcomes.correct, outcomes.total)
    )
    class_pairs = list(map(_round_proportion, correct, total))
    counts = {
        OVERALL: _round_proportion(correct.sum(), total.sum()),
        "correct": [pair[0] for pair in class_pairs],
        "total": [pair[1] for pair in class_pairs],
        "backdoor": _round_proportion(
            int((outcomes.attack_success == 1).sum()), int((outcomes.attack_success >= 0).sum())
        ),
    }
    if class_count == 2:
        bins = bin_margins(outcomes.margins)
        counts |= {name: _merge_score_bins(bins[outcomes.labels == label]) for label, name in enumerate(SCORE_NAMES)}
    sample_count = _round_down(len(outcomes.labels))
    for name, mean in _compute_bounded_means(outcomes.values).items():
        counts[SUM_PREFIX + name] = encode_sum(sample_count, mean * sample_count)
    return counts


def _round_down(count: float) -> int:
    return int(count // _UNIT) * _UNIT


def _round_proportion(success_count: float, total_count: float) -> list[int]:
    """Return [successes, total] with the total and the rarer outcome rounded down; [0, 0] below two units.

    The more frequent outcome gets the remainder. Rounding it instead would tell one exception from none.
    """
    if (total := _round_down(total_count)) < 2 * _UNIT:
        return [0, 0]
    failure_count = total_count - success_count
    return [_round_down(success_count) if success_count < failure_count else total - _round_down(failure_count), total]


def _merge_score_bins(bins: Array) -> list[int]:
    """Return a histogram with `_UNIT` at the mean bin of each group of at least `_UNIT` samples, adjacent by score.

    A group is first clipped to the neighbourhood of the narrowest run of `_UNIT` samples that overlaps it, so that
    fewer than `_UNIT` samples far from all others cannot move its mean. Below two units the histogram is empty.
    """
    histogram, bins = [0] * SCORE_BINS, np.sort(bins)
    if (group_count := len(bins) // _UNIT) < 2:
        return histogram
    run_widths = bins[_UNIT - 1 :] - bins[: 1 - _UNIT]
    for start, end in pairwise(len(bins) * index // group_count for index in range(group_count + 1)):
        runs = np.arange(max(start - _UNIT + 1, 0), min(end, len(run_widths)))
        run = runs[np.lexsort((abs(2 * runs + _UNIT - start - end), run_widths[runs]))[0]]  # Ties: the most central.
        margin = _CLIP_MARGIN_WIDTHS * run_widths[run]
        histogram[round(bins[start:end].clip(bins[run] - margin, bins[run + _UNIT - 1] + margin).mean())] += _UNIT
    return histogram


def _compute_bounded_means(values_by_name: dict[str, Array]) -> dict[str, float]:
    """Return each value's releasable mean; none below three units, where too few samples would set the bounds."""
    values_by_name = {
        name: np.nan_to_num(values, nan=_MAX_VALUE).clip(-_MAX_VALUE, _MAX_VALUE)
        for name, values in values_by_name.items()
        if len(values) >= 3 * _UNIT
    }
    means = {name: _compute_bounded_mean(values) for name, values in values_by_name.items()}
    if "label" in means and "squared_label" in means:  # Rounding a raw second moment would cancel the variance.
        variance = _compute_bounded_mean(np.minimum((values_by_name["label"] - means["label"]) ** 2, _MAX_VALUE))
        means["squared_label"] = variance + means["label"] ** 2
    return {name: mean for name, mean in means.items() if abs(mean) < _MAX_VALUE / 2}


def _compute_bounded_mean(values: Array) -> float:
    """Return the mean of the clipped values, rounded to the change that `_UNIT` samples can cause.

    The clipping bounds ignore the `_UNIT` − 1 smallest and largest values, so no smaller group can widen them.
    """
    low, high = np.sort(values)[[_UNIT - 1, -_UNIT]].tolist()
    if low == high:
        return float(low)
    radius = 2.0 ** math.ceil(math.log2(high - low))
    centre = round((low + high) / radius) * radius / 2
    step = radius / (len(values) // _UNIT)
    return round(float(values.clip(centre - radius, centre + radius).mean()) / step) * step if step else 0.0
