"""Routes that propose a job. The gateway builds the job spec and initial model, and opens no path from a request."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from fastapi import Path as PathParameter
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import open_atomic_writer
from fedloom.common.retry import poll_until, retry_call
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import Refused
from fedloom.ledger.records import JobProposal
from fedloom.ledger.store.blob_store import MODELS
from fedloom.ledger.store.client import StoreError
from fedloom.protocol.job_spec import MAX_MODEL_BYTES, MAX_NODES
from fedloom.tensors.weights import DIGEST_PATTERN, compute_digest
from fedloom_gateway.auth import AdminUser
from fedloom_gateway.context import CurrentGateway, Gateway
from fedloom_gateway.errors import ConflictError
from fedloom_gateway.jobs import JobDetail
from fedloom_gateway.schemas import NAME_PATTERN, RequestModel

router = APIRouter(tags=["Jobs"])

_CHECKPOINT_RETENTION_SECONDS = 24 * 3600
_STORE_TIMEOUT_SECONDS = 10
_STORE_RETRY_SECONDS = 0.2


class ProposalBody(RequestModel):
    """A job to propose.

    `nodes` maps each invited organisation, ours included, to its maximum number of nodes. `settings` holds the keys of
    a job file. `checkpoint` is the SHA-256 of an uploaded model to start from.
    """

    name: Annotated[str, Field(pattern=NAME_PATTERN)]
    node_counts: dict[str, Annotated[int, Field(ge=0, le=MAX_NODES)]] = Field(
        alias="nodes", min_length=1, max_length=32
    )
    settings: dict[str, Any]
    checkpoint: Annotated[str, Field(pattern=DIGEST_PATTERN)] | None = None


@router.post(
    "/jobs",
    name="propose",
    status_code=201,
    responses={200: {"model": JobDetail, "description": "It was proposed before."}},
)
def propose_job(admin: AdminUser, gateway: CurrentGateway, body: ProposalBody, response: Response) -> JobDetail:
    """Propose a job without approving it. Repeating a proposal changes nothing; another job with its name is a 409."""
    with admin.record_action("propose", body.name) as action:
        proposal, initial_model = _build_proposal(gateway, body)
        action.detail = proposal.purpose
        with suppress(Refused):
            action.is_repeated = bool(gateway.mirror.get_job(body.name))
        if not action.is_repeated:
            _wait_for_store(gateway)
            Contract(gateway.client, body.name).propose_job(proposal)
        snapshot = gateway.mirror.get_job(body.name).snapshot
        if (snapshot.record.proposer, snapshot.record.proposal) != (gateway.organisation, proposal):
            raise ConflictError(f"Another job is named {body.name} already. Choose another name.")
        if snapshot.record.round_number == 0:
            _upload_initial_model(gateway, body.name, initial_model)
    response.status_code = 200 if action.is_repeated else 201
    return snapshot.detail


@router.put(
    "/checkpoints/{sha256}",
    status_code=204,
    max_body_size=MAX_MODEL_BYTES,
    openapi_extra={"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}},
)
async def upload_checkpoint(
    admin: AdminUser,
    gateway: CurrentGateway,
    sha256: Annotated[str, PathParameter(pattern=DIGEST_PATTERN)],
    request: Request,
) -> None:
    """Upload a safetensors model for a proposal to start from. It is kept for a day."""
    path, hasher = _get_checkpoint_path(gateway, sha256), hashlib.sha256()
    for existing_path in path.parent.glob("*"):
        with suppress(FileNotFoundError):
            if existing_path.stat().st_mtime < time.time() - _CHECKPOINT_RETENTION_SECONDS:
                existing_path.unlink()
    with admin.record_action("upload checkpoint", sha256), open_atomic_writer(path) as file:
        async for chunk in request.stream():
            hasher.update(chunk)
            await run_in_threadpool(file.write, chunk)
        if hasher.hexdigest() != sha256:
            raise UserError(f"The upload's SHA-256 is {hasher.hexdigest()}, not the one in its URL. Send it again.")


def _build_proposal(gateway: Gateway, body: ProposalBody) -> tuple[JobProposal, bytes]:
    """Validate `body`, and return its proposal and its serialised initial model."""
    organisations = gateway.list_organisations()
    if unknown_names := [name for name in body.node_counts if name not in organisations]:
        raise UserError(
            f"The network has no organisation {unknown_names[0]!r:.70}. Invite some of {', '.join(organisations)}."
        )
    client_count = sum(body.node_counts.values())
    if gateway.organisation not in body.node_counts or not 1 <= client_count <= MAX_NODES:
        raise UserError(f"A job invites its proposer, {gateway.organisation}, and 1 to {MAX_NODES:,} nodes in all.")
    if body.checkpoint and not _get_checkpoint_path(gateway, body.checkpoint).exists():
        raise UserError(f"No checkpoint has the SHA-256 {body.checkpoint}. Upload it first.")
    checkpoint = _get_checkpoint_path(gateway, body.checkpoint).read_bytes() if body.checkpoint else None
    data = body.settings.get("data", {})
    settings = body.settings | {"data": data | {"clients": client_count} if isinstance(data, dict) else data}
    from fedloom.protocol.proposal_builder import build_job_spec  # Imported lazily, because it loads torch.

    job_spec, initial_model = build_job_spec(settings, gateway.config.models, checkpoint)
    purpose = body.settings.get("purpose", "")
    return job_spec.to_proposal(body.name, purpose, compute_digest(initial_model), body.node_counts), initial_model


def _get_checkpoint_path(gateway: Gateway, sha256: str) -> Path:
    return gateway.config.state_directory / "checkpoints" / sha256


def _wait_for_store(gateway: Gateway) -> None:
    if not poll_until(
        gateway.store.is_reachable, interval_seconds=_STORE_RETRY_SECONDS, timeout_seconds=_STORE_TIMEOUT_SECONDS
    ):
        raise JobError(f"Our store at {gateway.config.store} must keep the starting model. Start the aggregator.")


def _upload_initial_model(gateway: Gateway, job_name: str, initial_model: bytes) -> None:
    """Put `initial_model` in our store, retrying for `_STORE_TIMEOUT_SECONDS`.

    The store accepts blobs only for a job that it sees on the ledger. It is another process with its own ledger client,
    whose peer may be a block behind ours.
    """
    try:
        retry_call(
            lambda: gateway.store.put_blob(job_name, MODELS, initial_model),
            StoreError,
            interval_seconds=_STORE_RETRY_SECONDS,
            timeout_seconds=_STORE_TIMEOUT_SECONDS,
        )
    except StoreError as error:
        raise JobError(f"The job is proposed, but lacks its starting model ({error}). Propose again.") from None
