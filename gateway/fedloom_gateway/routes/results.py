"""Routes for a job's results: rounds, metrics, node health, the pool and the model."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic import Field

from fedloom.ledger.records import PoolRecord
from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.exact_counts import read_exact_counts
from fedloom.metrics.round_summary import summarise_round
from fedloom.tensors.weights import compute_digest
from fedloom.training import model_export
from fedloom_gateway.auth import AdminUser, ViewerUser
from fedloom_gateway.context import CurrentGateway, RequestedJob
from fedloom_gateway.errors import ConflictError, NotFoundError
from fedloom_gateway.mirror import MirroredJob
from fedloom_gateway.nodes import NodeHealth, build_node_health
from fedloom_gateway.rounds import CurvePoint, RoundDetail
from fedloom_gateway.schemas import Page, PaginationQuery, ResponseModel

router = APIRouter(tags=["Results"])

_MAX_CURVE_POINTS = 200
_MAX_ROUND = 100_000


def _load_history(job: RequestedJob) -> MirroredJob:
    job.history.load_required_rounds(job.snapshot)
    return job


JobWithHistory = Annotated[MirroredJob, Depends(_load_history)]
RoundNumber = Annotated[int, Path(alias="round", ge=1, le=_MAX_ROUND)]


class OwnMetrics(ResponseModel):
    """The unrounded metrics of one round on the organisation's own held-out data."""

    metrics: dict[str, float]
    accuracy_by_class: list[float | None]


class JobProgress(ResponseModel):
    """A job's latest metrics, its curve of at most 200 points, and attestation counts by organisation."""

    latest_metrics: dict[str, float] = Field(alias="scores")
    """The metrics of `headline`."""
    headline: RoundDetail | None
    """The newest round that the most organisations have measured. Its `metric_notes` explain absent figures."""
    curve: list[CurvePoint]
    parameter_names: list[str] = Field(alias="layers")
    attested: dict[str, int]
    dissented: dict[str, int]


@router.get("/jobs/{job}/rounds", response_model=Page[RoundDetail])
def list_rounds(job: JobWithHistory, pagination: PaginationQuery) -> Response:
    """List the final rounds from round 1, with their metrics, rejections and attestations."""
    items = ",".join(job.history.list_rounds_json(pagination.offset + 1, pagination.offset + pagination.limit))
    return Response(f'{{"items":[{items}],"total":{job.history.round_count}}}', media_type="application/json")


@router.get("/jobs/{job}/rounds/{round}")
def show_round(job: JobWithHistory, round_number: RoundNumber) -> RoundDetail:
    """Get one final round."""
    if detail := job.history.get_round(round_number):
        return detail
    raise NotFoundError(
        f"Job {job.contract.job_name} has {job.history.round_count} final rounds, so no round {round_number}."
    )


@router.get("/jobs/{job}/rounds/{round}/own-metrics")
def show_own_metrics(
    user: AdminUser, gateway: CurrentGateway, job: JobWithHistory, round_number: RoundNumber
) -> OwnMetrics:
    """Get a final round's exact metrics on our own held-out data. No other organisation receives them."""
    job_name, organisation = job.contract.job_name, gateway.organisation
    record = job.contract.get_round(show_round(job, round_number).round_number)
    if not (counts := read_exact_counts(gateway.store, job_name, record, organisation)):
        raise NotFoundError(f"{organisation}'s store has no metrics of round {round_number} of job {job_name}.")
    summary = summarise_round(selected=(), refused={}, report=None, counts={organisation: counts})
    return OwnMetrics(metrics=summary.scalar_metrics, accuracy_by_class=summary.evaluation.accuracy_by_class)


@router.get("/jobs/{job}/progress")
def show_progress(job: JobWithHistory) -> JobProgress:
    """Get the job's metrics by round, and how many rounds each organisation attested."""
    history, members = job.history, job.snapshot.record.members
    headline = history.get_headline_round(job.snapshot)
    return JobProgress(
        latest_metrics=headline.metrics if headline else {},
        headline=headline,
        curve=history.compute_curve(_MAX_CURVE_POINTS),
        parameter_names=list(history.parameter_names),
        attested={name: history.statistics.attested[name] for name in members},
        dissented={name: history.statistics.dissented[name] for name in members},
    )


@router.get("/jobs/{job}/nodes")
def list_nodes(job: JobWithHistory, pagination: PaginationQuery) -> Page[NodeHealth]:
    """List each registered node's health, and how often each of its layers was flagged."""
    record = job.snapshot.record
    participants = pagination.slice_items(record.participants)
    items = [build_node_health(participant, record, job.history.statistics) for participant in participants]
    return Page(items=items, total=len(record.participants))


@router.get("/jobs/{job}/pool")
def show_pool(job: RequestedJob) -> PoolRecord:
    """Get each node's contribution to the pool, and the ballots on them. No route serves the samples."""
    if pool := job.snapshot.pool:
        return pool
    raise NotFoundError(f"Job {job.contract.job_name} has no pool: its alpha is 0, or it has not started.")


@router.get(
    "/jobs/{job}/model", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}}
)
def download_model(
    user: ViewerUser,
    gateway: CurrentGateway,
    job: RequestedJob,
    requested_round: Annotated[
        int | None, Query(alias="round", ge=1, le=_MAX_ROUND, description="The newest by default.")
    ] = None,
    model_format: Annotated[Literal["exported", "attested"], Query(alias="form")] = "exported",
) -> Response:
    """Get a safetensors model: `exported` with its preprocessing for `fedloom predict`, or exactly as `attested`."""
    job_name, snapshot = job.contract.job_name, job.refresh_snapshot()
    final_round_count, job_spec = snapshot.summary.final_round_count, snapshot.parsed.job_spec
    round_number = requested_round or final_round_count
    if not 1 <= round_number <= final_round_count or not (result := job.contract.get_round(round_number).result):
        advice = "It has ended." if snapshot.record.phase == "ended" else "Wait for it."
        raise NotFoundError(f"Job {job_name} has {final_round_count} final rounds, so no such model. {advice}")
    if not job_spec or not snapshot.is_member:
        raise ConflictError(
            snapshot.parsed.error
            or f"{gateway.organisation} is not a member of job {job_name}, so it cannot download the model."
        )
    with user.record_action("download model", job_name, f"round {round_number}, {result.model_digest}"):
        content = gateway.store.get_blob(BlobKey(job_name, MODELS, result.model_digest), job_spec.max_file_bytes)
        if model_format == "exported":
            content = model_export.export_model(job_spec.model_name, job_spec.sample_schema, content)
    headers = {
        "content-disposition": f'attachment; filename="{job_name}-round-{round_number}.safetensors"',
        "x-sha256": compute_digest(content) if model_format == "exported" else result.model_digest,
    }
    return Response(content, media_type="application/octet-stream", headers=headers)
