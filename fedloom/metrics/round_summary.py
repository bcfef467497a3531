"""The summary of a final round, from which results, the gateway and the audit derive their own records."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from fedloom.metrics import Counts, EvaluationMetrics, measure, measure_trusted
from fedloom.metrics.results import RoundResult


class ClientOutcomes(Protocol):
    """The fields of an `AggregationReport` that a summary reads. That class is in a higher layer."""

    @property
    def accepted(self) -> Sequence[int]:
        """The indices of the clients whose updates were aggregated."""

    @property
    def rejected(self) -> Mapping[int, str]:
        """The rejection reason, by client index."""

    @property
    def flags(self) -> Mapping[int, Sequence[int]]:
        """The indices of the flagged parameter tensors, by client index."""

    @property
    def similarity(self) -> Mapping[int, float]:
        """The relative squared norm of the update, by client index."""


@dataclass(frozen=True)
class RoundSummary:
    """The outcome of each sampled client's update, and the metrics of the new model. Keys are client indices."""

    accepted: list[int]
    refused: dict[int, str]
    """The reason for each update that received no permit."""
    filtered: dict[int, str]
    """The reason for each permitted update that the aggregation rejected."""
    missing: list[int]
    """The sampled clients that submitted no update."""
    flags: dict[int, list[int]]
    """The indices of the parameter tensors that the defence flagged, for every client that it scored."""
    similarity: dict[int, float]
    evaluation: EvaluationMetrics

    @property
    def rejected(self) -> dict[int, str]:
        """The union of `refused` and `filtered`, sorted by client index."""
        return dict(sorted((self.refused | self.filtered).items()))

    @property
    def scalar_metrics(self) -> dict[str, float]:
        """Accuracy, backdoor accuracy and the task's metrics over all organisations, where they are defined."""
        accuracies = {"accuracy": self.evaluation.accuracy, "backdoor_accuracy": self.evaluation.backdoor_accuracy}
        return _drop_undefined(accuracies | self.evaluation.metrics)

    @property
    def scalar_metrics_by_organisation(self) -> dict[str, dict[str, float]]:
        """Accuracy and the task's metrics, where they are defined, for each organisation with counts."""
        task_metrics = self.evaluation.metrics_by_organisation
        return {
            organisation: _drop_undefined({"accuracy": accuracy} | task_metrics.get(organisation, {}))
            for organisation, accuracy in self.evaluation.accuracy_by_organisation.items()
        }

    def to_round_result(
        self,
        *,
        round_number: int,
        seconds: float,
        model_sha256: str,
        weight_divergence: float | None = None,
        attested: Iterable[str] = (),
        dissenters: Iterable[str] = (),
        one_sided_exclusions: Mapping[int, list[str]] | None = None,
    ) -> RoundResult:
        """Build the round's entry in `result.json`. The parameters are the fields that a summary does not hold."""
        return RoundResult(
            round=round_number,
            seconds=seconds,
            model_sha256=model_sha256,
            accepted=list(map(str, self.accepted)),
            rejected={str(index): reason for index, reason in self.rejected.items()},
            missing=list(map(str, self.missing)),
            flags={str(index): flagged for index, flagged in self.flags.items()},
            similarity={str(index): value for index, value in self.similarity.items()},
            similarity_variance=statistics.pvariance(self.similarity.values()) if self.similarity else None,
            weight_divergence=weight_divergence,
            attested=list(attested),
            dissenters=list(dissenters),
            one_sided_exclusions={str(index): names for index, names in (one_sided_exclusions or {}).items()},
            **self.evaluation.model_dump(exclude={"adjusted", "unconfirmed", "omitted"}),
        )


def summarise_round(
    *,
    selected: Iterable[int],
    refused: Mapping[int, str],
    report: ClientOutcomes | None,
    counts: Mapping[str, Counts] | None = None,
    submitted: Iterable[int] | None = None,
    member_count: int | None = None,
) -> RoundSummary:
    """Combine a round's permit decisions, aggregation report and evaluation counts.

    `selected` are the sampled clients, `refused` has the reason for each update without a permit, and `counts` are by
    organisation. `report` is None if it could not be read; the summary then has no accepted or filtered updates.
    `submitted` defaults to the clients in `refused` or `report`, so pass it if `report` can be None.
    Pass the job's `member_count` if other parties made the counts: without it they are trusted, as in a simulation.
    """
    accepted, filtered = (list(report.accepted), dict(report.rejected)) if report else ([], {})
    if submitted is None:
        submitted = (*refused, *accepted, *filtered)
    return RoundSummary(
        accepted=accepted,
        refused=dict(refused),
        filtered=filtered,
        missing=sorted(set(selected).difference(submitted)),
        flags={index: list(flagged) for index, flagged in report.flags.items()} if report else {},
        similarity=dict(report.similarity) if report else {},
        evaluation=measure_trusted(counts or {}) if member_count is None else measure(counts or {}, member_count),
    )


def _drop_undefined(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None}
