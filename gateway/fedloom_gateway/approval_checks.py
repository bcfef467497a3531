"""The checks that a job must pass before the gateway signs our organisation's approval."""

from fedloom.common.errors import UserError
from fedloom.ledger.records import JobProposal
from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.protocol.job_spec import JobSpec, compute_proposal_digest
from fedloom_gateway.context import Gateway
from fedloom_gateway.errors import ConflictError
from fedloom_gateway.mirror import MirroredJob


def require_approvable(gateway: Gateway, job: MirroredJob, displayed_digest: str | None) -> None:
    """Raise ConflictError unless the job may be approved, and the ledger holds the proposal that was displayed.

    A proposal never changes, but a ledger that is restored from a backup can hold another under the same name.
    """
    snapshot = job.snapshot
    proposal, job_spec = snapshot.record.proposal, snapshot.parsed.job_spec
    if snapshot.approval_error or not job_spec:
        raise ConflictError(snapshot.approval_error)
    if job.contract.get_job().proposal != proposal:
        raise ConflictError("The ledger's proposal is not the one that this gateway shows. Restart the gateway.")
    if displayed_digest not in (None, compute_proposal_digest(proposal)):
        raise ConflictError("The proposal has another digest than the one that you read. Read the job again.")
    if unknown_names := snapshot.invited_node_counts.keys() - set(gateway.list_organisations()):
        raise ConflictError(
            f"The job invites {min(unknown_names)}, which is not in the network, so its majorities are not what they "
            "seem. Decline the job."
        )
    if job_spec.start == "seed":
        _require_seeded_start(gateway, job_spec, proposal)


def _require_seeded_start(gateway: Gateway, job_spec: JobSpec, proposal: JobProposal) -> None:
    """Rebuild the initial model if the gateway has its code. Otherwise only the aggregator does, before round 1."""
    from fedloom.protocol.seeded_start import check_seeded_start  # Imported lazily, because they load torch.
    from fedloom.protocol.spec_model import find_model_source

    if model_source := find_model_source(job_spec, gateway.config.models):
        key = BlobKey(proposal.job_name, MODELS, proposal.model_digest)
        try:
            check_seeded_start(
                job_spec,
                model_source,
                proposal.model_digest,
                lambda: gateway.store.get_blob(key, job_spec.max_file_bytes),
            )
        except UserError as error:
            raise ConflictError(str(error)) from error
