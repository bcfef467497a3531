"""An aggregator's part in the shared pool: vote on the contributions, merge the accepted ones, and purge at the end."""

import logging
import secrets
import time

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.data.pool import encryption
from fedloom.data.pool.contributions import Contribution, check_contribution_size, merge_contributions
from fedloom.ledger.contract import MAX_REASON_BYTES, Contract
from fedloom.ledger.records import JobRecord, Offer, PoolRecord
from fedloom.ledger.store.blob_store import KEYS, POOL, BlobKey
from fedloom.ledger.store.client import StoreError
from fedloom.service.job_context import JobContext
from fedloom.tensors.weights import MalformedError
from fedloom.training.update_validation import encode_ballot_reason
from fedloom_aggregator.blob_fetcher import GRACE_SECONDS, BlobFetcher
from fedloom_aggregator.phase_timer import PhaseTimer

log = logging.getLogger("fedloom")


class PoolAssembler:
    """Builds one job's pool in round 0. The pool is *sealed* once the ballots have fixed the accepted contributions."""

    def __init__(
        self, contract: Contract, context: JobContext, blob_fetcher: BlobFetcher, phase_timer: PhaseTimer
    ) -> None:
        self._contract = contract
        self._context = context
        self._blob_fetcher = blob_fetcher
        self._phase_timer = phase_timer
        self._contributions: dict[int, Contribution] = {}
        """The decrypted contributions by client index, cached from the ballot until the pool is assembled."""

    def seal_pool(self, job: JobRecord) -> str | None:
        """If the pool is sealed, store it and return its digest. Otherwise cast any due vote and return None."""
        pool, organisation = self._contract.get_pool(), self._contract.organisation
        if pool.sealed:
            return self._assemble_pool(pool)
        if organisation not in pool.ballots:
            finished_clients = {offer.client_index for offer in pool.offers if offer.complete or offer.refusal}
            pending_organisations = {
                client_organisation
                for client_index, client_organisation in self._context.client_organisations.items()
                if client_index not in finished_clients and client_organisation not in job.departed
            }
            if self._phase_timer.check_timeout("pool contributions", pending_organisations):
                self._vote_on_contributions(pool)
        elif len(pool.ballots) >= job.quorum and organisation not in pool.freeze_votes:
            pending_organisations = set(job.active_members) - pool.ballots.keys()
            if self._phase_timer.check_timeout("pool ballots", pending_organisations):
                self._contract.vote_freeze_contributions(ballots=sorted(pool.ballots)[: job.quorum])
        return None

    def _vote_on_contributions(self, pool: PoolRecord) -> None:
        """Cast a ballot that accepts each complete contribution that can be decrypted and is valid."""
        job_name, rules_version = self._contract.job_name, self._context.job_spec.rules_version
        accepted: list[int] = []
        refused: dict[int, str] = {}
        retry_until = time.monotonic() + GRACE_SECONDS
        for offer in (offer for offer in pool.offers if offer.complete):
            try:
                self._load_contribution(offer, [self._context.client_organisations[offer.client_index]], retry_until)
                accepted.append(offer.client_index)
            except (MalformedError, StoreError) as error:
                log.warning("Job %s, pool: refused client %d: %r", job_name, offer.client_index, str(error))
                reason = error.reason if isinstance(error, MalformedError) else Reason(ReasonCode.UNAVAILABLE)
                refused[offer.client_index] = encode_ballot_reason(reason, rules_version, MAX_REASON_BYTES)
        self._contract.vote_contributions(accepted=accepted, refused=refused)

    def _assemble_pool(self, pool: PoolRecord) -> str:
        """Merge the accepted contributions in the order of their client indices, store them and return the digest."""
        context, offers = self._context, {offer.client_index: offer for offer in pool.offers}
        contributions = [
            self._load_contribution(offers[client_index], context.record.members)
            for client_index in sorted(pool.accepted)
        ]
        merged_pool = merge_contributions(contributions, context.job_spec.sample_schema, context.job.pool)
        self._contributions.clear()
        return self._blob_fetcher.blob_store.add_blob(self._contract.job_name, POOL, merged_pool.to_bytes())

    def _load_contribution(self, offer: Offer, key_holders: list[str], retry_until: float = 0) -> Contribution:
        """Read a contribution's chunks from the ledger and its key from `key_holders`, and decrypt and validate it."""
        job_name, job, client_index = self._contract.job_name, self._context.job, offer.client_index
        if client_index not in self._contributions:
            blob_key = BlobKey(job_name, KEYS, offer.key_digest)
            encryption_key = self._blob_fetcher.fetch_bytes(blob_key, encryption.KEY_BYTES, key_holders, retry_until)
            chunks = (self._contract.get_chunk(client_index, chunk_index) for chunk_index in range(len(offer.chunks)))
            content = encryption.decrypt_chunks(chunks, encryption_key, job_name, client_index)
            contribution = Contribution.from_bytes(content, self._context.job_spec.sample_schema, job.pool)
            if len(contribution) != offer.sample_count:
                raise MalformedError(Reason(ReasonCode.WRONG_SAMPLE_COUNT, len(contribution), offer.sample_count))
            if reason := check_contribution_size(contribution, job):
                raise MalformedError(reason)
            self._contributions[client_index] = contribution
        return self._contributions[client_index]


def purge_pool_chunks(contract: Contract) -> None:
    """Purge every contribution's chunks from all peers.

    All aggregators do this at the same time, so each picks contributions at random to avoid duplicate transactions.
    """
    while unpurged_clients := contract.get_pool().unpurged:
        contract.purge_contribution(secrets.choice(unpurged_clients))
