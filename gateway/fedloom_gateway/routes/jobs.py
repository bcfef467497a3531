"""Routes that list jobs and submit our organisation's responses and votes."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from fedloom.ledger.contract import MAX_REASON_BYTES
from fedloom.ledger.records import JobRecord
from fedloom.tensors.weights import DIGEST_PATTERN
from fedloom_gateway.approval_checks import require_approvable
from fedloom_gateway.auth import AdminUser, User
from fedloom_gateway.context import CurrentGateway, RequestedJob
from fedloom_gateway.errors import ConflictError
from fedloom_gateway.jobs import Action, JobDetail, JobSummary
from fedloom_gateway.mirror import MirroredJob
from fedloom_gateway.routes.certificates import require_certificates
from fedloom_gateway.schemas import NAME_PATTERN, Page, PaginationQuery, RequestModel

router = APIRouter(tags=["Jobs"])

_PHASE_ORDER = ("running", "ready", "proposed", "ended")


class ApprovalBody(RequestModel):
    """The certificate names of the nodes that we register in a job. With none, we only validate and attest.

    `digest`, if given, is the job's `asks.digest` as the admin read it.
    """

    node_names: list[Annotated[str, Field(pattern=NAME_PATTERN)]] = Field(alias="nodes", max_length=1000)
    proposal_digest: Annotated[str, Field(pattern=DIGEST_PATTERN)] | None = Field(default=None, alias="digest")


class ReasonBody(RequestModel):
    """A reason, which is written to the ledger."""

    reason: Annotated[str, Field(min_length=1, max_length=MAX_REASON_BYTES)]


@router.get("/jobs")
def list_jobs(gateway: CurrentGateway, pagination: PaginationQuery) -> Page[JobSummary]:
    """List all jobs: first those that await our response, then running, ready, proposed and ended ones."""
    jobs = [job.snapshot.summary for job in gateway.mirror.list_jobs()]
    jobs.sort(key=lambda job: ("decline" not in job.actions, _PHASE_ORDER.index(job.phase), job.name))
    return Page(items=pagination.slice_items(jobs), total=len(jobs))


@router.get("/jobs/{job}")
def show_job(job: RequestedJob) -> JobDetail:
    """Get the job's requirements, the organisations' responses, and what it is waiting for."""
    return job.snapshot.detail


@router.post("/jobs/{job}/approve", name="approve")
def approve_job(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob, body: ApprovalBody) -> JobDetail:
    """Participate with these nodes. It is a 409 if the job is `unapprovable`, or falsely claims a seeded start."""
    requirements = job.snapshot.detail.requirements
    log_detail = f"nodes: {', '.join(body.node_names) or 'none'}"
    if requirements:
        labels = "leave" if requirements.shares_labels else "stay"
        log_detail = f"alpha {requirements.alpha:g}; labels {labels}; {log_detail}"

    def validate_and_approve() -> None:
        require_approvable(gateway, job, body.proposal_digest)
        require_certificates(gateway, body.node_names)
        job.contract.approve_job(body.node_names)

    return _submit_once(
        admin,
        job,
        "approve",
        log_detail,
        submit_transaction=validate_and_approve,
        is_recorded=lambda record: record.approvals.get(gateway.organisation) == body.node_names,
    )


@router.post("/jobs/{job}/decline", name="decline")
def decline_job(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob, body: ReasonBody) -> JobDetail:
    """Refuse to participate."""
    return _submit_once(
        admin,
        job,
        "decline",
        body.reason,
        submit_transaction=lambda: job.contract.decline_job(body.reason),
        is_recorded=lambda record: gateway.organisation in record.declined,
    )


@router.post("/jobs/{job}/start", name="start")
def vote_to_start(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob) -> JobDetail:
    """Vote to start without the organisations that have not approved. It takes a quorum."""
    return _submit_once(
        admin,
        job,
        "start",
        "",
        submit_transaction=job.contract.vote_start,
        is_recorded=lambda record: gateway.organisation in record.start_votes,
    )


@router.post("/jobs/{job}/cancel", name="cancel")
def vote_to_cancel(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob, body: ReasonBody) -> JobDetail:
    """Vote to end the job. It takes a quorum."""
    return _submit_once(
        admin,
        job,
        "cancel",
        body.reason,
        submit_transaction=lambda: job.contract.vote_cancel(body.reason),
        is_recorded=lambda record: gateway.organisation in record.cancel_votes,
    )


@router.post("/jobs/{job}/leave", name="leave")
def leave_job(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob, body: ReasonBody) -> JobDetail:
    """Withdraw permanently from a running job."""
    return _submit_once(
        admin,
        job,
        "leave",
        body.reason,
        submit_transaction=lambda: job.contract.leave_job(body.reason),
        is_recorded=lambda record: gateway.organisation in record.departed,
    )


def _submit_once(
    admin: User,
    job: MirroredJob,
    action_name: Action,
    log_detail: str,
    *,
    submit_transaction: Callable[[], object],
    is_recorded: Callable[[JobRecord], bool],
) -> JobDetail:
    """Log an idempotent action, call `submit_transaction` unless `is_recorded` is already true, and return the job.

    The contract treats a write-once key that exists as success, even if it holds a different response. So `is_recorded`
    is checked again on a snapshot that the client reads at or after the commit.
    """
    contract = job.contract
    with admin.record_action(action_name, contract.job_name, log_detail) as action:
        action.is_repeated = is_recorded(job.refresh_snapshot().record)
        if not action.is_repeated:
            submit_transaction()
            if not is_recorded(job.refresh_snapshot().record):
                raise ConflictError(
                    f"{contract.organisation} has given job {contract.job_name} another answer, which is final."
                )
    return job.snapshot.detail
