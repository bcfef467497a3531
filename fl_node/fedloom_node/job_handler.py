"""A node's part in a job: train on each round's model, and submit the update."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

from fedloom.aggregation import AggregationReport
from fedloom.data.pool.contributions import MAX_POOL_BYTES, Contribution
from fedloom.ledger.errors import Refused
from fedloom.ledger.records import JobStatus, RoundRecord
from fedloom.ledger.store.blob_store import MODELS, POOL, BlobKey, get_updates_namespace
from fedloom.ledger.store.client import StoreError
from fedloom.service.job_context import JobContext
from fedloom.service.job_watcher import IDLE_SECONDS
from fedloom.tensors.weights import Weights
from fedloom.training.client import TrainingClient
from fedloom_node.participant import ParticipatingNode
from fedloom_node.pool_contributor import PoolContributor
from fedloom_node.update_encoder import UpdateEncoder

log = logging.getLogger("fedloom")

_UPLOAD_THREADS = 64
_PHASE_POLL_SECONDS = 1
_BATCH_WINDOW_SECONDS = 0.5


@dataclass(frozen=True)
class _PendingUpdate:
    """An update that is trained and serialised, but not yet submitted."""

    round_number: int
    content: bytes
    sample_count: int


class NodeJobHandler:
    """The `JobHandler` for all of this process's nodes in one job. They train in turn, and submit concurrently."""

    def __init__(self, context: JobContext, nodes: list[ParticipatingNode]) -> None:
        self._context = context
        self._nodes = nodes
        self._contract = nodes[0].contract
        self._store = nodes[0].identity.store
        self._update_encoder = UpdateEncoder(self._contract, context)
        self._pool_contributor = PoolContributor(context, nodes)
        self._training_client: TrainingClient | None = None
        self._pending_updates: dict[int, _PendingUpdate] = {}
        """By client index. A failed submission is retried from here, without training again."""
        self._latest_report: AggregationReport | None = None
        self._base_model_blob = b""
        """The previous model's file, if the model has frozen tensors: the store then sends only what has changed."""

    def handle_status(self, status: JobStatus) -> float | None:
        """Contribute to the pool in round 0, and train and submit in the `submit` phase of every later round."""
        if status.job.phase == "ended" or self._contract.organisation in status.job.departed:
            with suppress(StoreError):
                self._load_report(status.job.round_number - 1)  # Logs the last round's rejections.
            return None  # The pool exists only in memory, and is freed with this handler.
        open_round = status.round_record
        if open_round and open_round.round_number == 0 and self._context.job.pool.alpha:
            self._pool_contributor.contribute_samples()
        if open_round and open_round.phase == "submit":
            self._train_and_submit(open_round)
            self._load_report(open_round.round_number - 1)  # Logs rejections even if no node is selected now.
        return IDLE_SECONDS

    def _train_and_submit(self, round_record: RoundRecord) -> None:
        """Train and submit for each local node that is selected for the round and has not submitted."""
        round_number = round_record.round_number
        pending_clients = set(round_record.selected) - set(round_record.submitted)
        pending_nodes = [node for node in self._nodes if node.client_index in pending_clients]
        if not pending_nodes:
            return
        model = self._fetch_model(round_record.previous_model_digest)
        previous_report = self._load_report(round_number - 1)
        training_client = self._get_training_client()
        submissions, training_finished = [], threading.Event()
        with ThreadPoolExecutor(_UPLOAD_THREADS) as executor:  # Uploads overlap with the next node's training.
            is_awaited = list(executor.map(lambda node: self._join_round(node, round_record), pending_nodes))
            polled_at = time.monotonic()
            try:
                for node in compress(pending_nodes, is_awaited):
                    if time.monotonic() - polled_at > _PHASE_POLL_SECONDS:
                        if self._contract.get_round(round_number).phase != "submit":
                            break  # Training for a closed round would make the nodes late for the next one too.
                        polled_at = time.monotonic()
                    self._train_update(training_client, node, round_number, model, previous_report)
                    submissions.append(executor.submit(self._submit_update, node, round_record, training_finished))
            finally:
                training_finished.set()
        for submission in submissions:
            submission.result()

    def _join_round(self, node: ParticipatingNode, round_record: RoundRecord) -> bool:
        """Return whether the round waits for `node`. A node that missed a round must first report as available."""
        if node.client_index not in round_record.awaited:
            try:
                node.contract.report_available(round_record.round_number, round_record.quorum_certificate)
            except Refused:
                return False
        return True

    def _train_update(
        self,
        training_client: TrainingClient,
        node: ParticipatingNode,
        round_number: int,
        model: Weights,
        previous_report: AggregationReport | None,
    ) -> None:
        """Train `model` on the node's samples and put the update in `_pending_updates`, unless it is there already."""
        client_index, account = node.client_index, node.privacy_account
        if client_index in self._pending_updates and self._pending_updates[client_index].round_number == round_number:
            return
        update = training_client.train_round(
            round_number,
            client_index,
            model,
            node.dataset.samples,
            previous_report,
            account,
            node.dataset.batch_minimum,
        )
        if account:
            log.info("%s has spent %s", node.identity.name, account.describe_spending())
        content = self._update_encoder.encode_update(update, round_number, client_index)
        self._pending_updates[client_index] = _PendingUpdate(round_number, content, update.sample_count)

    def _submit_update(
        self, node: ParticipatingNode, round_record: RoundRecord, training_finished: threading.Event
    ) -> None:
        """Upload the node's pending update to the organisation's store, and commit its digest to the ledger.

        A block costs every peer far more than one more transaction in a block. So the transaction is held back until
        `training_finished` or the end of the current batch window, and is sent together with the other nodes'.
        """
        job_name, round_number = self._contract.job_name, round_record.round_number
        update = self._pending_updates[node.client_index]
        digest = node.identity.store.put_blob(job_name, get_updates_namespace(round_number), update.content)
        training_finished.wait(_BATCH_WINDOW_SECONDS - time.monotonic() % _BATCH_WINDOW_SECONDS)
        node.contract.submit_update(
            round_number, round_record.quorum_certificate, update_digest=digest, sample_count=update.sample_count
        )
        del self._pending_updates[node.client_index]
        log.info("Job %s, round %d: %s submitted", job_name, round_number, node.identity.name)

    def _load_report(self, round_number: int) -> AggregationReport | None:
        """Return the aggregation report of a final round; there is none before round 1.

        On the first call for a round, log the reason for each rejected update of a local node.
        """
        if round_number < 1 or (self._latest_report and self._latest_report.round_number == round_number):
            return self._latest_report
        final_round = self._contract.get_final_round(round_number)
        content = self._fetch_model_blob(final_round.result.report_digest)
        self._latest_report = AggregationReport.from_bytes(content)
        reasons, job_name = final_round.refused | self._latest_report.rejected, self._contract.job_name
        for node in self._nodes:
            if reason := reasons.get(node.client_index):
                log.warning("Job %s, round %d: %s was rejected: %r", job_name, round_number, node.identity.name, reason)
        return self._latest_report

    def _get_training_client(self) -> TrainingClient:
        """Return the job's training client. It is created on first use, when the pool has been sealed."""
        if not self._training_client:
            context = self._context
            self._training_client = TrainingClient(
                context.job, context.torch_model, self._fetch_pool(), context.adversary
            )
        return self._training_client

    def _fetch_pool(self) -> Contribution | None:
        """Download the pool whose digest a quorum attested in round 0. Return None if the job has no pool."""
        pool_settings = self._context.job.pool
        if not pool_settings.alpha:
            return None
        key = BlobKey(self._contract.job_name, POOL, self._contract.get_final_round(0).result.pool_digest)
        content = self._store.get_blob(key, 2 * MAX_POOL_BYTES)
        return Contribution.from_bytes(content, self._context.job_spec.sample_schema, pool_settings)

    def _fetch_model(self, digest: str) -> Weights:
        content = self._fetch_model_blob(digest, self._base_model_blob)
        model = self._context.read_model(content)
        self._base_model_blob = content if self._context.torch_model.layout.get_frozen_names(model) else b""
        return model

    def _fetch_model_blob(self, digest: str, base_content: bytes = b"") -> bytes:
        """Download a model or a report. The store omits the blocks that `base_content` already has."""
        key = BlobKey(self._contract.job_name, MODELS, digest)
        return self._store.get_blob(key, self._context.job_spec.max_file_bytes, base_content)
