"""A job from one organisation's perspective: its requirements, the responses to it, and the allowed actions."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from fedloom.common.errors import UserError
from fedloom.ledger.records import JobProposal, JobRecord, PoolRecord
from fedloom.protocol.description_format import JobDescription
from fedloom.protocol.job_description import describe_job
from fedloom.protocol.job_limits import find_rules_version_error
from fedloom.protocol.job_spec import JobSpec, compute_proposal_digest
from fedloom_gateway.schemas import ResponseModel

Action = Literal["approve", "decline", "start", "cancel", "leave"]


class JobRequirements(ResponseModel):
    """What a job requires of our organisation, derived from its validated job spec."""

    alpha: float
    """The fraction of each node's samples that it contributes to the pool."""
    shares_labels: bool = Field(alias="labels_leave")
    max_node_count: int = Field(alias="nodes")
    dataset_name: str = Field(alias="dataset")
    model_name: str = Field(alias="model")
    sentences: list[str] = Field(alias="in_words")
    """The description's summary. The first sentence is about the pool, and the last about what updates reveal."""
    job_spec: dict[str, Any] = Field(alias="terms")
    description: JobDescription
    proposal_digest: str = Field(alias="digest")
    """Pass it to `approve`, which then approves only this proposal."""


class OrganisationStatus(ResponseModel):
    """An invited organisation's response to a job, and its votes."""

    name: str
    max_node_count: int = Field(alias="seats")
    response: Literal["waiting", "approved", "declined", "left"] = Field(alias="answer")
    reason: str
    node_names: list[str] = Field(alias="nodes")
    votes_to_start: bool
    cancel_reason: str | None = Field(alias="votes_to_cancel")
    """None unless the organisation has voted to cancel."""


class JobSummary(ResponseModel):
    """A job's entry in the job list. `actions` are those that our admin may take now."""

    name: str
    purpose: str
    proposer: str
    phase: Literal["proposed", "ready", "running", "ended"]
    termination_reason: Literal["", "rounds", "target", "cancelled", "abandoned"] = Field(alias="ending")
    final_round_count: int = Field(alias="final_rounds")
    max_round_count: int = Field(alias="rounds")
    actions: list[Action]


class JobDetail(JobSummary):
    """A job's summary, with its requirements, the organisations' responses and what it is waiting for."""

    quorum: int
    organisations: list[OrganisationStatus]
    requirements: JobRequirements | None = Field(alias="asks")
    job_spec_error: str = Field(alias="unreadable")
    """Why `requirements` is None. Such a job cannot be approved."""
    approval_error: str = Field(alias="unapprovable")
    """Why we cannot approve a job that awaits our response; empty if we can."""
    status_message: str = Field(alias="waiting")


@dataclass(frozen=True)
class ParsedJobSpec:
    """The job spec of a proposal, or the error message from parsing it."""

    job_spec: JobSpec | None
    error: str = ""

    @classmethod
    def from_proposal(cls, proposal: JobProposal) -> "ParsedJobSpec":
        """Parse `proposal` without raising: another organisation wrote it, and its job must be listed regardless."""
        try:
            return cls(JobSpec.from_proposal(proposal))
        except UserError as error:
            return cls(None, str(error)[:1000].encode(errors="replace").decode())
        except Exception:
            return cls(None, f"The job spec of {proposal.job_name} cannot be read. Decline the job.")


@dataclass(frozen=True)
class JobSnapshot:
    """A job's ledger state at one time, and the API's views of it for `own_organisation`."""

    own_organisation: str
    record: JobRecord
    parsed: ParsedJobSpec
    round_status_message: str
    """What the current round of a running job is waiting for."""
    pool: PoolRecord | None

    @property
    def is_member(self) -> bool:
        """Whether the job started with `own_organisation` as a member."""
        return self.own_organisation in self.record.members

    @property
    def invited_node_counts(self) -> dict[str, int]:
        """The maximum number of nodes of each invited organisation."""
        return {invitation.name: invitation.node_count for invitation in self.record.proposal.organisations}

    @property
    def approval_error(self) -> str:
        """Why the proposal must not be approved, or "" if it may be."""
        return self.parsed.error or find_rules_version_error(self.record.proposal.rules_version)

    @cached_property
    def summary(self) -> JobSummary:
        """The job's entry in `GET /api/jobs`."""
        record, proposal = self.record, self.record.proposal
        return JobSummary(
            name=proposal.job_name,
            purpose=proposal.purpose,
            proposer=record.proposer,
            phase=record.phase,
            termination_reason=record.termination_reason,
            final_round_count=max(0, record.round_number - 1),
            max_round_count=proposal.rounds,
            actions=self._list_allowed_actions(),
        )

    @cached_property
    def detail(self) -> JobDetail:
        """The response of `GET /api/jobs/{job}`."""
        job_spec, node_counts = self.parsed.job_spec, self.invited_node_counts
        own_node_count = node_counts.get(self.own_organisation, 0)
        return JobDetail(
            **dict(self.summary),
            quorum=self.record.quorum,
            organisations=[self._build_organisation_status(name) for name in node_counts],
            requirements=_build_requirements(job_spec, self.record, own_node_count) if job_spec else None,
            job_spec_error=self.parsed.error,
            approval_error=self.approval_error if "decline" in self.summary.actions else "",
            status_message=self._format_status_message(),
        )

    def _build_organisation_status(self, name: str) -> OrganisationStatus:
        record = self.record
        names_by_response: dict[str, Container[str]] = {
            "left": record.departed,
            "declined": record.declined,
            "approved": record.approvals,
        }
        return OrganisationStatus(
            name=name,
            max_node_count=self.invited_node_counts[name],
            response=next((response for response, names in names_by_response.items() if name in names), "waiting"),
            reason=record.departed.get(name) or record.declined.get(name, ""),
            node_names=record.approvals.get(name, []),
            votes_to_start=name in record.start_votes,
            cancel_reason=record.cancel_votes.get(name),
        )

    def _list_allowed_actions(self) -> list[Action]:
        record, name = self.record, self.own_organisation
        is_excluded = name not in self.invited_node_counts or (record.members and name not in record.active_members)
        if record.phase == "ended" or is_excluded:
            return []
        can_respond = name not in record.approvals and name not in record.declined
        is_allowed: dict[Action, bool] = {
            "approve": can_respond and not self.approval_error,
            "decline": can_respond,
            "start": record.phase == "proposed" and name in record.approvals and name not in record.start_votes,
            "cancel": name not in record.cancel_votes,
            "leave": record.phase == "running",
        }
        return [action for action, allowed in is_allowed.items() if allowed]

    def _format_status_message(self) -> str:
        record = self.record
        if record.phase == "running":
            return self.round_status_message
        if record.phase != "proposed":
            return "The job starts once an approver's aggregator is running." if record.phase == "ready" else ""
        non_approvers = [name for name in self.invited_node_counts if name not in record.approvals]
        if non_approvers and len(record.start_votes) < record.quorum:
            votes = f"{record.quorum} votes to start without the rest (it has {len(record.start_votes)})"
            return f"The job needs the approval of {', '.join(non_approvers)}, or {votes}."
        node_count = sum(map(len, record.approvals.values()))
        return f"The approvers entered {node_count} nodes, and the job needs {record.proposal.min_updates}."


def _build_requirements(job_spec: JobSpec, record: JobRecord, max_node_count: int) -> JobRequirements:
    description = describe_job(job_spec, record, own_node_count=max_node_count)
    return JobRequirements(
        alpha=job_spec.pool.alpha,
        shares_labels=job_spec.pool.alpha > 0 and job_spec.pool.labels,
        max_node_count=max_node_count,
        dataset_name=job_spec.dataset_name,
        model_name=job_spec.model_name,
        sentences=description.summary,
        job_spec=job_spec.model_dump(mode="json"),
        description=description,
        proposal_digest=compute_proposal_digest(record.proposal),
    )
