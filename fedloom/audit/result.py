"""The result of an audit. Its size does not grow with the rounds, and it holds no weights or samples.

The attributes of these models are the keys of `fedloom audit --json` and of the gateway's REST response.
"""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, computed_field, model_validator

from fedloom.aggregation import AggregationReport
from fedloom.audit.calls import SignedCall
from fedloom.audit.job_history import JobHistory
from fedloom.audit.quorums import AttestedRound
from fedloom.common.formatting import format_count
from fedloom.metrics.rejection_reasons import UNCHANGED_MODEL_REASONS, describe_ballot_reason
from fedloom.metrics.round_summary import summarise_round
from fedloom.report.rendering import render_template

_MAX_LISTED_ROUNDS, _MAX_LISTED_REASONS = 12, 8
_MAX_TIMESTAMP_SECONDS = 2**37
_UNCLASSIFIED = "The checks of completeness, which the release that stored this result lacked. Run the audit again."

AuditStatus = Literal["verified", "incomplete", "failed"]


class RoundList(BaseModel):
    """A list of round numbers, truncated to its length and its first 12 entries."""

    count: int = 0
    first: list[int] = []

    def add_round(self, round_number: int) -> None:
        """Append `round_number`."""
        self.count += 1
        self.first = [*self.first, round_number][:_MAX_LISTED_ROUNDS]

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.first))
        if self.count > len(self.first):
            return f"{format_count(self.count, 'round')} ({listed}, …)"
        return f"round{'s' if self.count > 1 else ''} {listed}"


class AdminAction(BaseModel):
    """A chaincode call that an admin signed, such as an approval."""

    function: str
    organisation: str
    name: str
    reason: str
    block: int
    time: datetime
    """By the signer's own clock."""


class OrganisationActivity(BaseModel):
    """An invited organisation's votes, counted in rounds."""

    member: bool
    agreed: int = 0
    dissented: RoundList = RoundList()
    untested: int = 0
    """Ballots cast without the accuracy test."""
    discarded: int = 0
    """Receipts for deleted updates."""
    one_sided_exclusions: dict[int, RoundList] = {}
    """By client index, the rounds in which an update that it refused was excluded, though no quorum refused it."""


class ContributorActivity(BaseModel):
    """A node's updates, counted in rounds."""

    organisation: str
    name: str
    selected: int = 0
    submitted: int = 0
    accepted: int = 0
    samples: int = 0
    """The sample count that it last declared."""
    pool_samples: int = 0
    rejections: dict[str, RoundList] = {}
    """By rejection reason."""

    def add_rejection(self, round_number: int, reason: str) -> None:
        """Record a rejection. After 8 distinct reasons, further ones are grouped as "Other reasons"."""
        is_listed = reason in self.rejections or len(self.rejections) < _MAX_LISTED_REASONS
        self.rejections.setdefault(reason if is_listed else "Other reasons", RoundList()).add_round(round_number)


class Audit(BaseModel):
    """The result of `verify`. If `failure` is set, the other fields are partial and must not be relied on."""

    format: Literal[1] = 1
    failure: str | None = None
    missing: list[str] = [_UNCLASSIFIED]
    """What an incomplete audit lacks, and how to supply it. A stored result without this key loads as incomplete."""
    proved: list[str] = []
    unproved: list[str] = []
    findings: list[str] = []
    """Irregularities that fail no check."""
    job: str = ""
    purpose: str = ""
    ledger: str = ""
    exporter: str = ""
    head: str = ""
    fingerprint: str = ""
    roots: list[tuple[str, str]] = []
    roots_given: bool = False
    ending: str = ""
    """The termination reason, or "" if the job was still running."""
    rounds: int = 0
    recomputed: int = 0
    model: str = ""
    pool: str = ""
    acts: list[AdminAction] = []
    changes: list[str] = []
    organisations: dict[str, OrganisationActivity] = {}
    contributors: dict[int, ContributorActivity] = {}
    """By client index."""

    @model_validator(mode="after")
    def _clear_missing_if_failed(self) -> Self:
        if not self.passed:
            self.missing = []
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether no check failed. An incomplete audit has passed too, so `status` is the stricter test."""
        return self.failure is None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> AuditStatus:
        """The value is "failed" if a check failed, otherwise "incomplete" if anything is `missing`, or "verified"."""
        if not self.passed:
            return "failed"
        return "incomplete" if self.missing else "verified"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        """The status and its meaning, in one line."""
        if self.status == "failed":
            return "Failed. A check failed, so do not rely on this bundle."
        findings = f", with {format_count(len(self.findings), 'finding')}" if self.findings else ""
        if self.status == "incomplete":
            return f"Incomplete{findings}. No check failed, but what is missing leaves the model unverified."
        caveat = " On this embedded ledger, one operator held every key." if self.ledger == "embedded" else ""
        return f"Verified{findings}. Every round was recomputed, and a majority of the organisations signed it.{caveat}"

    def record_job(self, history: JobHistory) -> None:
        """Record the job's purpose, organisations, nodes and admin actions."""
        self.purpose = history.proposal.purpose
        self.organisations = {name: OrganisationActivity(member=name in history.members) for name in history.invited}
        self.contributors = {
            participant.client_index: ContributorActivity(organisation=participant.organisation, name=participant.name)
            for participant in history.participants
        }
        calls = (call for function_calls in history.calls.get_calls(0).values() for call in function_calls)
        admin_calls = (call for call in calls if call.role == "admin" and call.function != "Start")
        self.acts = [_build_admin_action(call) for call in sorted(admin_calls, key=lambda call: call.position)]

    def record_round(self, attested: AttestedRound, report: AggregationReport | None) -> None:
        """Add a round that has passed its checks to the counts. `report` is None for round 0."""
        self.rounds, self.model = attested.number, attested.outcome.model_digest
        for name in attested.dissenters:
            self.organisations[name].dissented.add_round(attested.number)
        if report:
            self._count_votes(attested)
            self._count_updates(attested, report)

    def _count_votes(self, attested: AttestedRound) -> None:
        for name in attested.agreed:
            self.organisations[name].agreed += 1
        for ballot in attested.calls["Permit"]:
            self.organisations[ballot.organisation].untested += not ballot.tested
        for receipt in attested.calls["Discard"]:
            self.organisations[receipt.organisation].discarded += 1

    def _count_updates(self, attested: AttestedRound, report: AggregationReport) -> None:
        submissions = {call.client_index: call for call in attested.calls["Submit"]}
        refused = {
            client_index: _describe_refusal(attested.calls["Permit"], client_index)
            for client_index in submissions.keys() - attested.outcome.permitted
        }
        summary = summarise_round(selected=attested.selected, submitted=submissions, refused=refused, report=report)
        for client_index in attested.selected:
            self.contributors[client_index].selected += 1
        # The report of a round whose updates were deleted is unverified, so only submissions may index contributors.
        for client_index, submission in submissions.items():
            contributor = self.contributors[client_index]
            contributor.submitted += 1
            contributor.samples = submission.sample_count
            if client_index in summary.refused:
                contributor.add_rejection(attested.number, summary.refused[client_index])
            elif client_index in summary.filtered:
                reason = summary.filtered[client_index]
                prefix = "Not used" if reason in UNCHANGED_MODEL_REASONS else "Filtered by the defence"
                contributor.add_rejection(attested.number, f"{prefix}: {reason}")
            else:
                contributor.accepted += 1


def report_page(audit: Audit) -> str:
    """Render `audit` as one self-contained HTML page for a compliance officer."""
    return render_template("audit.html", audit=audit)


def _build_admin_action(call: SignedCall) -> AdminAction:
    return AdminAction(
        function=call.function,
        organisation=call.organisation,
        name=call.caller_name,
        reason=call.reason,
        block=call.position.block_number,
        time=datetime.fromtimestamp(min(max(call.timestamp_seconds, 0), _MAX_TIMESTAMP_SECONDS), UTC),
    )


def _describe_refusal(ballots: list[SignedCall], client_index: int) -> str:
    reasons = {
        ballot.organisation: describe_ballot_reason(ballot.refused[client_index])
        for ballot in ballots
        if client_index in ballot.refused
    }
    if not reasons:
        return "No quorum permitted it"
    return f"Refused by {', '.join(sorted(reasons))}: {'; '.join(sorted(set(reasons.values())))}"
