"""Evaluation metrics, computed from each organisation's counts. `docs/results.md` lists the counts."""

from collections.abc import Mapping

from pydantic import BaseModel

from fedloom.metrics.counts import Counts, is_consistent
from fedloom.metrics.pooling import Figures, compute_figures, find_suppressed_classes
from fedloom.metrics.robustness import FigureBounds

__all__ = ["Counts", "EvaluationMetrics", "measure", "measure_trusted"]


class EvaluationMetrics(BaseModel):
    """The metrics of one model. An accuracy is None where no sample defines it."""

    accuracy: float | None
    backdoor_accuracy: float | None
    accuracy_by_class: list[float | None]
    accuracy_by_organisation: dict[str, float | None]
    metrics: dict[str, float] = {}
    metrics_by_organisation: dict[str, dict[str, float]] = {}
    adjusted: list[str] = []
    """The figures that differ from the pooled value, because that is too far from the median organisation's."""
    unconfirmed: list[str] = []
    """The figures that too few organisations define to rule out a false value."""
    omitted: list[str] = []
    """The figures that are left out, because too many of their samples are in classes too small to be released."""


def measure(counts_by_organisation: Mapping[str, Counts], organisation_count: int = 0) -> EvaluationMetrics:
    """Compute each organisation's metrics, and overall metrics that a minority's false counts cannot move far.

    `organisation_count` is the number of organisations that could have reported; by default, those that did. An
    organisation whose counts are inconsistent is treated as having no samples.
    """
    evaluation, claims = _pool_counts(counts_by_organisation)
    bounds = FigureBounds(claims, max(organisation_count, len(counts_by_organisation)))
    by_class, metrics = (
        bounds.limit_class_accuracies(evaluation.accuracy_by_class),
        bounds.limit_metrics(evaluation.metrics),
    )
    omitted = []
    for label in (
        find_suppressed_classes(filter(is_consistent, counts_by_organisation.values())) if len(by_class) == 2 else ()
    ):
        omitted += [name := ("specificity", "sensitivity")[label], f"accuracy_by_class[{label}]"]
        by_class[label] = None
        metrics.pop(name, None)
    return evaluation.model_copy(
        update={
            "accuracy": bounds.limit_accuracy(evaluation.accuracy),
            "backdoor_accuracy": bounds.limit_backdoor_accuracy(evaluation.backdoor_accuracy),
            "accuracy_by_class": by_class,
            "metrics": metrics,
            "adjusted": [name for name in bounds.adjusted if name not in omitted],
            "unconfirmed": [name for name in bounds.unconfirmed if name not in omitted],
            "omitted": omitted,
        }
    )


def measure_trusted(counts_by_organisation: Mapping[str, Counts]) -> EvaluationMetrics:
    """Like `measure`, but the overall metrics are exactly the pooled ones. Use it only if one party made all counts."""
    return _pool_counts(counts_by_organisation)[0]


def _pool_counts(counts_by_organisation: Mapping[str, Counts]) -> tuple[EvaluationMetrics, list[Figures]]:
    """Return the pooled metrics, and each organisation's own figures."""
    consistent_counts = {
        name: counts if is_consistent(counts) else {} for name, counts in counts_by_organisation.items()
    }
    figures = {name: compute_figures([counts]) for name, counts in consistent_counts.items()}
    evaluation = EvaluationMetrics(
        **vars(compute_figures(list(consistent_counts.values()))),
        accuracy_by_organisation={name: each.accuracy for name, each in figures.items()},
        metrics_by_organisation={name: each.metrics for name, each in figures.items() if each.metrics},
    )
    return evaluation, list(figures.values())
