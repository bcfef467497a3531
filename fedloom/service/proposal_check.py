"""The checks of a proposal on the ledger that `fedloom check` runs before the organisation approves it."""

from collections.abc import Iterator
from contextlib import closing

from fedloom.common.errors import UserError
from fedloom.ledger.profile import Profile
from fedloom.ledger.records import JobRecord
from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.client import StoreClient
from fedloom.network.ports import HOST
from fedloom.protocol.job_limits import find_rules_version_error
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.seeded_start import check_seeded_start
from fedloom.service.config import AggregatorConfig, NodeConfig
from fedloom.service.job_context import get_model_source


def check_proposal(record: JobRecord, job_spec: JobSpec, config: NodeConfig | AggregatorConfig) -> Iterator[str]:
    """Yield a line for each check that passes, and raise UserError at the first that fails."""
    proposal = record.proposal
    if isinstance(config, NodeConfig):
        identity, store_address = config.nodes[0].identity, config.store
    else:
        identity, store_address = config.identity, config.listen.replace("0.0.0.0:", f"{HOST}:")
    profile = Profile.load(identity)
    organisation = profile.connection.organisation
    if organisation not in record.approvals and (error := find_rules_version_error(proposal.rules_version)):
        raise UserError(error)

    def fetch_model() -> bytes:
        with closing(StoreClient(profile, organisation, store_address)) as store:
            return store.get_blob(BlobKey(proposal.job_name, MODELS, proposal.model_digest), job_spec.max_file_bytes)

    if job_spec.start == "seed":
        model_source = get_model_source(job_spec, config, proposal.job_name)
        check_seeded_start(job_spec, model_source, proposal.model_digest, fetch_model)
        yield "  The starting model is the one that the job's seed gives."
