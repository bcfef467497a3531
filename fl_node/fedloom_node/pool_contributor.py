"""Contributing local samples to a job's shared pool, before round 1."""

import logging
from concurrent.futures import ThreadPoolExecutor

from fedloom.data.pool import encryption, proof_of_work
from fedloom.data.pool.contributions import Contribution
from fedloom.job import BaseJob
from fedloom.ledger.contract import MAX_REASON_BYTES
from fedloom.ledger.records import Offer
from fedloom.ledger.store.blob_store import KEYS
from fedloom.service.job_context import JobContext
from fedloom.tensors.weights import compute_digest
from fedloom.training.update_validation import encode_ballot_reason
from fedloom_node.participant import ParticipatingNode

log = logging.getLogger("fedloom")

_UPLOAD_THREADS = 4


class PoolContributor:
    """Sends the pool contribution, or the refusal to contribute, of each node of this process."""

    def __init__(self, context: JobContext, nodes: list[ParticipatingNode]) -> None:
        self._context = context
        self._nodes = nodes
        self._finished_clients: set[int] = set()

    def contribute_samples(self) -> None:
        """Contribute for each node that has neither a complete offer nor a refusal on the ledger."""
        pool = self._nodes[0].contract.get_pool()
        if pool.sealed:
            return
        offers = {offer.client_index: offer for offer in pool.offers}
        self._finished_clients |= {offer.client_index for offer in pool.offers if offer.complete or offer.refusal}
        with ThreadPoolExecutor(_UPLOAD_THREADS) as executor:
            futures = [
                executor.submit(self._contribute_for_node, node, offers.get(node.client_index))
                for node in self._nodes
                if node.client_index not in self._finished_clients
            ]
        for future in futures:
            future.result()

    def _contribute_for_node(self, node: ParticipatingNode, previous_offer: Offer | None) -> None:
        """Send the fraction `pool.alpha` of the node's samples, or record on the ledger why the node sends none."""
        job, adversary = self._context.job, self._context.adversary
        contribution = node.dataset.select_contribution(node.identity.client.profile.key)
        if adversary:
            contribution = adversary.poison_contribution(contribution, node.dataset.samples, node.client_index)
        if reason := node.dataset.find_pool_refusal(contribution):
            log.info(
                "Job %s: %s does not contribute to the pool: %s", node.contract.job_name, node.identity.name, reason
            )
            rules_version = self._context.job_spec.rules_version
            node.contract.refuse_contribution(encode_ballot_reason(reason, rules_version, MAX_REASON_BYTES))
        else:
            _send_contribution(node, job, contribution, previous_offer)
        self._finished_clients.add(node.client_index)


def _send_contribution(
    node: ParticipatingNode, job: BaseJob, contribution: Contribution, previous_offer: Offer | None
) -> None:
    """Encrypt `contribution`, upload its key to the organisation's store, and send its chunks as private data.

    `previous_offer` is an incomplete offer from before a restart. It is completed only if the samples are unchanged.
    """
    identity, contract, job_name = node.identity, node.contract, node.contract.job_name
    content = contribution.to_bytes()
    key = encryption.derive_key(identity.client.profile.key, job_name, content)
    if previous_offer and previous_offer.key_digest != compute_digest(key):
        log.warning("Job %s: %s's data has changed since its offer, so it does not contribute", job_name, identity.name)
        return
    chunks = encryption.encrypt_chunks(content, key, job_name, node.client_index)
    contract.offer_contribution(
        nonce=proof_of_work.find_nonce(job_name, identity.organisation, identity.name, job.pool.difficulty),
        sample_count=len(contribution),
        chunks=chunks,
        key_digest=identity.store.put_blob(job_name, KEYS, key),
    )
    for chunk_index, chunk in enumerate(chunks):
        contract.give_chunk(chunk_index, chunk)
    log.info("Job %s: %s contributed %d samples to the pool", job_name, identity.name, len(contribution))
