"""The figures of the union of several organisations' samples, with every count taken at face value."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedloom.metrics.counts import MIN_RELEASED_SAMPLES, OVERALL, REGRESSION_SUM_NAMES, SUM_PREFIX, Counts
from fedloom.metrics.score_histograms import compute_auroc

_MEAN_REMAINDER = (MIN_RELEASED_SAMPLES - 1) / 2
"""The expected number of samples that rounding down removes from a count."""
_MAX_SUPPRESSED_FRACTION = 0.1

Proportion = tuple[float, float]
"""The number of successes, and the number of trials."""


@dataclass(frozen=True)
class Figures:
    """The figures of one set of samples. Each is None or absent if the samples do not define it."""

    accuracy: float | None
    backdoor_accuracy: float | None
    accuracy_by_class: list[float | None]
    metrics: dict[str, float]


def compute_figures(all_counts: Sequence[Counts]) -> Figures:
    """Pool `all_counts`, which must be consistent.

    The figures by class omit counts whose number of classes is not the median one.
    """
    class_counts = sorted(len(counts["total"]) for counts in all_counts if counts.get("total"))
    class_count = class_counts[len(class_counts) // 2] if class_counts else 0
    comparable_counts = [counts for counts in all_counts if len(counts.get("total", ())) == class_count]
    by_class = [
        _pool_proportions(
            _estimate_proportion(counts, counts["correct"][label], counts["total"][label])
            for counts in comparable_counts
        )
        for label in range(class_count if class_count > 1 else 0)
    ]
    metrics = _compute_mean_metrics(all_counts)
    if class_count == 2:
        metrics |= {"auroc": compute_auroc(comparable_counts), "sensitivity": by_class[1], "specificity": by_class[0]}
    return Figures(
        accuracy=_pool_proportions(map(_estimate_overall_proportion, all_counts)),
        backdoor_accuracy=_pool_proportions(
            _estimate_proportion(counts, *counts["backdoor"]) for counts in all_counts if counts.get("backdoor")
        ),
        accuracy_by_class=by_class,
        metrics={name: value for name, value in metrics.items() if value is not None and math.isfinite(value)},
    )


def find_suppressed_classes(all_counts: Iterable[Counts]) -> list[int]:
    """Return the binary labels of which disclosure control hid more than `_MAX_SUPPRESSED_FRACTION` of the samples.

    A site where a class is rare tends to be the one where the model misses it, so the other sites' figure is too high.
    """
    released, suppressed = [0, 0], [0, 0]
    for counts in all_counts:
        if len(totals := counts.get("total", ())) == 2:
            remainder = counts[OVERALL][1] - sum(totals) if counts.get(OVERALL) else 0
            for label, total in enumerate(totals):
                released[label] += total
                suppressed[label] += 0 if total else min(max(remainder, 0) // totals.count(0), 2 * MIN_RELEASED_SAMPLES)
    return [
        label
        for label in (0, 1)
        if released[label] and suppressed[label] > _MAX_SUPPRESSED_FRACTION * (released[label] + suppressed[label])
    ]


def _estimate_overall_proportion(counts: Counts) -> Proportion:
    """Return the number of correct predictions and of all predictions, over all classes."""
    correct, total = counts.get(OVERALL) or (sum(counts.get("correct", ())), sum(counts.get("total", ())))
    return _estimate_proportion(counts, correct, total)


def _estimate_proportion(counts: Counts, success_count: int, total: int) -> Proportion:
    """Return a pair of `counts`. If they are rounded, add the expected remainder to the total and the rarer outcome."""
    if OVERALL not in counts or not total:
        return success_count, total
    success_fraction = 0.5 if 2 * success_count == total else float(2 * success_count < total)
    return success_count + success_fraction * _MEAN_REMAINDER, total + _MEAN_REMAINDER


def _pool_proportions(proportions: Iterable[Proportion]) -> float | None:
    success_count, total = map(math.fsum, zip((0, 0), *proportions, strict=True))
    return success_count / total if total else None


def _compute_mean_metrics(all_counts: Iterable[Counts]) -> dict[str, float | None]:
    """Return the model's own metrics and, for a regression, the errors."""
    sample_counts: dict[str, int] = defaultdict(int)
    totals: dict[str, float] = defaultdict(float)
    for name, values in sorted((name, list(entry)) for counts in all_counts for name, entry in counts.items()):
        if name.startswith(SUM_PREFIX):
            sample_counts[name] += values[0]
            totals[name] += math.ldexp(values[1], values[2])
    means = {name.removeprefix(SUM_PREFIX): totals[name] / count for name, count in sample_counts.items() if count}
    if not means.keys() >= set(REGRESSION_SUM_NAMES):
        return dict(means)
    absolute, squared, label, squared_label = map(means.pop, REGRESSION_SUM_NAMES)
    variance = squared_label - label * label
    r_squared = 1 - squared / variance if variance > 1e-12 * abs(squared_label) else None
    return {**means, "rmse": math.sqrt(max(squared, 0)), "mae": absolute, "r2": r_squared}
