"""The sentences that say why a round's figures are absent, adjusted or uncertain."""

from collections.abc import Iterable, Mapping

from fedloom.ledger.records import RoundRecord
from fedloom.metrics import Counts, EvaluationMetrics
from fedloom.metrics.counts import MIN_RELEASED_SAMPLES, OVERALL, is_consistent
from fedloom_gateway.jobs import JobSnapshot

_MEMBERS_ONLY_NOTE = "Only the job's members receive its metrics."
_ROUNDING_NOTE = (
    f"The figures are estimates: each organisation rounds its counts to units of {MIN_RELEASED_SAMPLES} samples, "
    f"and a proportion needs {2 * MIN_RELEASED_SAMPLES} samples. Each proportion is rounded separately, and can be off "
    f"by about {MIN_RELEASED_SAMPLES // 2} samples per organisation: 10 points on 50 samples."
)
_BUDGET_CAUSE = (
    "the job has a privacy budget, so an aggregator releases figures only from held-out data with `public = true`"
)
_DATA_CAUSE = (
    f"an aggregator releases figures only if it runs and has {MIN_RELEASED_SAMPLES} held-out samples or more that are "
    "not under a privacy budget"
)


def build_metric_notes(
    snapshot: JobSnapshot, record: RoundRecord, counts: Mapping[str, Counts], evaluation: EvaluationMetrics
) -> list[str]:
    """Describe the figures in `evaluation`, which come from `counts`, the readable part of what `record` lists."""
    job_spec, is_active = snapshot.parsed.job_spec, snapshot.own_organisation in snapshot.record.active_members
    unreadable = [name for name in record.metrics if name not in counts]
    if not is_active and unreadable:
        return [_MEMBERS_ONLY_NOTE]
    cause = _BUDGET_CAUSE if job_spec and job_spec.privacy.budget else _DATA_CAUSE
    names_by_template: dict[str, Iterable[str]] = {
        f"No figures from {{}}: {cause}.": (
            name for name in snapshot.record.active_members if name not in record.metrics
        ),
        "No figures from {}: the metrics file has not reached our store, or is malformed.": unreadable,
        "No figures from {}: the counts are impossible.": (name for name in counts if not is_consistent(counts[name])),
        "Omitted, because too many of the class's samples are in groups too small to release: {}.": list_scalar_names(
            evaluation.omitted
        ),
        "Adjusted, because the pooled value is far from the median organisation's: {}.": list_scalar_names(
            evaluation.adjusted
        ),
        "Unconfirmed, because too few organisations report them to rule out a false value: {}.": list_scalar_names(
            evaluation.unconfirmed
        ),
    }
    notes = [template.format(text) for template, names in names_by_template.items() if (text := ", ".join(names))]
    return notes + [_ROUNDING_NOTE] * any(OVERALL in each for each in counts.values())


def list_scalar_names(figure_names: Iterable[str]) -> list[str]:
    """Return `figure_names` without the accuracies by class, which the API does not serve."""
    return [name for name in figure_names if not name.startswith("accuracy_by_class[")]
