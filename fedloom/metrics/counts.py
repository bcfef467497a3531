"""The format of one organisation's evaluation counts. `docs/results.md` lists the names."""

import math
from collections.abc import Mapping, Sequence

Counts = Mapping[str, Sequence[int]]

SUM_PREFIX = "sum:"
"""A count whose name has this prefix is [sample count, m, e], where a value's sum over the samples is m × 2^e."""
REGRESSION_SUM_NAMES = ("absolute_error", "squared_error", "label", "squared_label")
SCORE_NAMES = ("negative_scores", "positive_scores")
"""The histograms of a binary classifier's margin, by class."""
OVERALL = "overall"
"""[correct, total] over all classes. Only rounded counts have it, because their classes do not add up to it."""
MIN_RELEASED_SAMPLES = 10
"""The fewest samples that a released figure may describe, and the unit to which released counts are rounded."""

_MAX_MAGNITUDE = 2**63


def encode_sum(sample_count: int, total: float) -> list[int]:
    """Encode `total`, a sum over `sample_count` samples, as the three integers that `SUM_PREFIX` describes."""
    fraction, exponent = math.frexp(total)
    return [sample_count, int(fraction * 2**53), exponent - 53]


def is_consistent(counts: Counts) -> bool:
    """Return True if some set of samples could have produced `counts`."""
    sums = [values for name, values in counts.items() if name.startswith(SUM_PREFIX)]
    correct, total = counts.get("correct", ()), counts.get("total", ())
    pairs = [pair for name in ("backdoor", OVERALL) if (pair := counts.get(name))]
    negatives, positives = (counts.get(name, ()) for name in SCORE_NAMES)
    return (
        all(abs(value) <= _MAX_MAGNITUDE for values in counts.values() for value in values)
        and all(len(values) == 3 and values[0] >= 0 and -1200 < values[2] < 900 for values in sums)
        and len(correct) == len(total)
        and all(len(pair) == 2 and 0 <= pair[0] <= pair[1] for pair in (*zip(correct, total, strict=True), *pairs))
        and len(negatives) == len(positives)
        and min((*negatives, *positives), default=0) >= 0
    )
