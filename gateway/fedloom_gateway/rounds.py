"""The API's view of a final round, and counts over a job's final rounds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from fedloom.aggregation import AggregationReport
from fedloom.ledger.records import Outcome, RoundRecord
from fedloom.metrics import Counts
from fedloom.metrics.rejection_tracker import RejectionTracker
from fedloom.metrics.round_summary import summarise_round
from fedloom_gateway.jobs import JobSnapshot
from fedloom_gateway.metric_notes import build_metric_notes, list_scalar_names
from fedloom_gateway.schemas import ResponseModel


class Rejection(ResponseModel):
    """A rejected update: the stage that rejected it, the reason, and the layers that the defence flagged."""

    client_index: int = Field(alias="seat")
    stage: Literal["permit", "defence"] = Field(alias="by")
    reason: str
    flagged_parameters: list[str] = Field(alias="layers")


class RoundDetail(ResponseModel):
    """A final round: its ledger record joined with its aggregation report from the store."""

    round_number: int = Field(alias="round")
    model_sha256: str
    metrics: dict[str, float]
    """Over the held-out data of all organisations that released counts, limited to a band around their median."""
    adjusted_metrics: list[str]
    """The metrics that the band changed."""
    unconfirmed_metrics: list[str]
    """The metrics that too few organisations report to rule out a false value."""
    metric_notes: list[str]
    """Sentences that say why figures are absent, adjusted or uncertain."""
    metrics_by_organisation: dict[str, dict[str, float]]
    has_report: bool = Field(alias="verdicts_read")
    """False until the store returns the aggregation report. Until then the defence's results are absent."""
    submitted: list[int]
    accepted: list[int]
    rejected: list[Rejection]
    missing: list[int]
    flags: dict[int, list[int]]
    """By client index, the indices of the parameters that the defence flagged."""
    attested: list[str]
    dissenters: list[str]
    one_sided_exclusions: dict[int, list[str]]
    """By client index, the organisations that excluded the update although they are fewer than a quorum."""
    attestations: dict[str, Outcome]
    untested: list[str]
    """The organisations whose ballots included no accuracy test."""


class CurvePoint(ResponseModel):
    """The metrics of one round. A point that stands for several rounds has the rejections of them all."""

    round_number: int = Field(alias="round")
    metrics: dict[str, float]
    rejection_count: int = Field(alias="rejections")


def build_round_detail(
    snapshot: JobSnapshot,
    record: RoundRecord,
    report: AggregationReport | None,
    counts: Mapping[str, Counts],
    parameter_names: Sequence[str],
) -> RoundDetail:
    """Join a round's `record` with the `report` and `counts` from the store. `parameter_names` names the flags."""
    summary = summarise_round(
        selected=record.selected,
        submitted=record.submitted,
        refused=record.refused,
        report=report,
        counts=counts,
        member_count=len(snapshot.record.members),
    )
    flags = {client_index: indices for client_index, indices in summary.flags.items() if indices}
    rejections = [
        Rejection(client_index=client_index, stage="permit", reason=reason, flagged_parameters=[])
        for client_index, reason in summary.refused.items()
    ]
    for client_index, reason in summary.filtered.items():
        names = [parameter_names[index] for index in flags.get(client_index, ()) if 0 <= index < len(parameter_names)]
        rejections.append(
            Rejection(client_index=client_index, stage="defence", reason=reason, flagged_parameters=names)
        )
    return RoundDetail(
        round_number=record.round_number,
        model_sha256=record.result.model_digest if record.result else "",
        metrics=summary.scalar_metrics,
        adjusted_metrics=list_scalar_names(summary.evaluation.adjusted),
        unconfirmed_metrics=list_scalar_names(summary.evaluation.unconfirmed),
        metric_notes=build_metric_notes(snapshot, record, counts, summary.evaluation),
        metrics_by_organisation=summary.scalar_metrics_by_organisation,
        has_report=report is not None,
        submitted=record.submitted,
        accepted=summary.accepted,
        rejected=sorted(rejections, key=lambda rejection: rejection.client_index),
        missing=summary.missing,
        flags=flags,
        attested=record.agreed,
        dissenters=record.dissenters,
        one_sided_exclusions=record.one_sided_exclusions,
        attestations=record.attestations,
        untested=[name for name, ballot in record.ballots.items() if not ballot.tested],
    )


class RoundStatistics:
    """Counts by client index and by organisation, updated as rounds are loaded so that no request scans the rounds."""

    def __init__(self) -> None:
        self.accepted: Counter[int] = Counter()
        self.rejected: Counter[int] = Counter()
        self.missed: Counter[int] = Counter()
        self.flags: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self.attested: Counter[str] = Counter()
        self.dissented: Counter[str] = Counter()
        self.latest_states: dict[int, tuple[int, str, str]] = {}
        """By client index: the last round that selected the client, its state in that round, and a note."""
        self.rejection_tracker = RejectionTracker()
        self._last_tracked_round = 0

    def add_round(self, detail: RoundDetail, previous_detail: RoundDetail | None) -> None:
        """Count `detail` in place of `previous_detail`, the same round as it was last loaded, if any."""
        if previous_detail:
            self._update_counters(previous_detail, Counter.subtract)
        self._update_counters(detail, Counter.update)
        round_number = detail.round_number
        reasons = {rejection.client_index: rejection.reason for rejection in detail.rejected}
        states = dict.fromkeys(detail.submitted, ("healthy", f"It submitted in round {round_number}."))
        states |= dict.fromkeys(detail.missing, ("silent", f"It sent nothing in round {round_number}."))
        states |= {index: ("rejected", f"Round {round_number}: {reason}") for index, reason in reasons.items()}
        self.latest_states |= {
            client_index: (round_number, *state)
            for client_index, state in states.items()
            if self.latest_states.get(client_index, (0,))[0] <= round_number
        }
        if detail.has_report and round_number > self._last_tracked_round:
            self._last_tracked_round = round_number
            self.rejection_tracker.record_round(
                round_number, list(map(str, detail.accepted)), {str(index): reason for index, reason in reasons.items()}
            )

    def _update_counters(self, detail: RoundDetail, operation: Callable[[Counter[Any], Sequence[Any]], None]) -> None:
        operation(self.accepted, detail.accepted)
        operation(self.rejected, [rejection.client_index for rejection in detail.rejected])
        operation(self.missed, detail.missing)
        operation(self.attested, detail.attested)
        operation(self.dissented, detail.dissenters)
        for client_index, parameter_indices in detail.flags.items():
            operation(self.flags[client_index], parameter_indices)
