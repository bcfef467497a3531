"""An organisation's work on one round: validate the updates, and compute and attest the result."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from fedloom.aggregation import (
    AggregationReport,
    Participation,
    PlaintextUpdates,
    RoundUpdates,
    ServerState,
    compute_round,
)
from fedloom.aggregation.rules import get_rules
from fedloom.common.errors import UserError
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.ledger.contract import MAX_REASON_BYTES, Contract
from fedloom.ledger.records import FinalRound, JobRecord, RoundRecord, Submission
from fedloom.ledger.store.blob_store import MODELS, BlobKey, get_updates_namespace
from fedloom.ledger.store.client import StoreError
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON
from fedloom.service.job_context import JobContext
from fedloom.tensors import weights
from fedloom.tensors.update import WITHHELD_DIGEST, Update, decode_update, make_label
from fedloom.tensors.weights import BytesLike, MalformedError, Weights
from fedloom.training.update_validation import encode_ballot_reason, runs_accuracy_test, validate_update
from fedloom_aggregator.blob_fetcher import GRACE_SECONDS, BlobFetcher
from fedloom_aggregator.held_out_evaluator import HeldOutEvaluator

log = logging.getLogger("fedloom")

_DOWNLOAD_THREADS = 8


class RoundProcessor:
    """Processes the rounds of a job with plaintext updates. `SecureRoundProcessor` extends it to secret-shared ones.

    The steps of a training round, in order, are `validate_updates`, `attest_round`, `adopt_result` and
    `replicate_updates`. Each can be repeated after a failure or a restart.
    """

    def __init__(
        self, contract: Contract, context: JobContext, blob_fetcher: BlobFetcher, evaluator: HeldOutEvaluator
    ) -> None:
        self._contract = contract
        self._context = context
        self._blob_fetcher = blob_fetcher
        self._client_organisations = context.client_organisations
        self._evaluator = evaluator
        self._cached_model: tuple[str, Weights] | None = None
        """The digest and the weights of the model that was loaded last."""
        self._cached_report_digest = 0, ""
        """The round that was adopted last and the digest of its report, which the next round's state needs."""
        self._cached_updates: dict[tuple[int, int], Update] = {}
        """By round number and client index, from the ballot until the attestation."""
        blob_fetcher.blob_store.add_blob(contract.job_name, MODELS, context.torch_model.layout.to_bytes())

    def advance_reveals(self, job: JobRecord, round_record: RoundRecord) -> bool:
        """Return whether all values that the round's votes need have been revealed. Plaintext updates need none."""
        return True

    def attest_initial_model(self, pool_digest: str) -> None:
        """Attest round 0: the initial model and the pool, which the local store has, and the clients of round 1."""
        model_digest = self._context.record.proposal.model_digest
        self._load_model(model_digest)
        self._contract.attest_start(
            model_digest=model_digest, pool_digest=pool_digest, next_selected=self._select_next_clients(0)
        )

    def validate_updates(self, round_record: RoundRecord) -> None:
        """Download and validate every submitted update, and cast the `Permit` ballot that lists the refused ones."""
        round_number, rules_version = round_record.round_number, self._context.job_spec.rules_version
        previous_model = self._load_model(round_record.previous_model_digest)
        self._cached_updates = {key: update for key, update in self._cached_updates.items() if key[0] == round_number}
        retry_until = time.monotonic() + GRACE_SECONDS

        def fetch_from_submitter(submission: Submission) -> Update:
            if submission.digest == WITHHELD_DIGEST:
                raise MalformedError(BUDGET_SPENT_REASON)
            holders = [self._client_organisations[submission.client_index]]
            return self._fetch_update(round_record, submission, previous_model, holders, retry_until)

        refused: dict[int, str] = {}
        with ThreadPoolExecutor(_DOWNLOAD_THREADS) as executor:
            downloads = {
                submission.client_index: executor.submit(fetch_from_submitter, submission)
                for submission in round_record.submissions
            }
            for client_index, download in downloads.items():
                reason, detail = self._validate_download(download, previous_model)
                if reason:
                    job_name = self._contract.job_name
                    log.warning("Job %s, round %d: refused client %d: %r", job_name, round_number, client_index, detail)
                    refused[client_index] = encode_ballot_reason(reason, rules_version, MAX_REASON_BYTES)
        self._contract.permit_updates(
            round_number,
            round_record.quorum_certificate,
            closed_by=round_record.closed_by,
            refused=refused,
            tested=runs_accuracy_test(self._context.job, self._evaluator.held_out_samples),
        )

    def attest_round(self, round_record: RoundRecord) -> None:
        """Aggregate the permitted updates, store the new model and the report, and commit their digests in `Attest`."""
        job_name, round_number = self._contract.job_name, round_record.round_number
        state = self._load_state(round_record)
        next_state, report = compute_round(self._context.job, state, self._load_updates(round_record, state))
        blob_store = self._blob_fetcher.blob_store
        model_digest = blob_store.add_blob(job_name, MODELS, *weights.to_chunks(next_state.model))
        report_digest = blob_store.add_blob(job_name, MODELS, report.to_bytes())
        self._contract.attest_round(
            round_number,
            round_record.quorum_certificate,
            ballots=sorted(round_record.ballots),
            frozen_by=round_record.frozen_by,
            previous_model_digest=round_record.previous_model_digest,
            permitted=round_record.permitted,
            model_digest=model_digest,
            report_digest=report_digest,
            next_selected=self._select_next_clients(round_number),
            target_reached=self._evaluator.reaches_target_accuracy(next_state.model),
        )
        self._cached_updates = {key: update for key, update in self._cached_updates.items() if key[0] != round_number}
        log.info("Job %s, round %d: attested %s", job_name, round_number, model_digest)

    def adopt_result(self, round_record: FinalRound) -> None:
        """Store the model and the report that the quorum attested, and post the model's metrics on the held-out data.

        The quorum's result is adopted even if this organisation attested another.
        """
        contract = self._contract
        round_number, result = round_record.round_number, round_record.result
        model = self._load_model(result.model_digest)
        if round_number == 0:
            return
        self._fetch_model_blob(result.report_digest)
        self._cached_report_digest = round_number, result.report_digest
        if contract.organisation in round_record.dissenters:
            log.warning(
                "Job %s, round %d: the quorum agreed on another result than ours", contract.job_name, round_number
            )
        self._evaluator.publish_metrics(round_record, model)

    def replicate_updates(self, round_record: RoundRecord) -> None:
        """Copy every permitted update to the local store, so that an audit of the round needs no other store."""
        for submission, holders in _list_permitted_submissions(round_record):
            key = self._get_update_key(round_record, submission)
            if not self._blob_fetcher.blob_store.has_blob(key):
                self._blob_fetcher.fetch_content(key, self._context.job_spec.max_file_bytes, holders)

    def discard_updates(self, round_number: int) -> None:
        """Delete a final round's updates. The `Discard` receipt is committed first, so every deletion has one."""
        quorum_certificate = self._contract.get_final_round(round_number).agreed[: self._context.record.quorum]
        self._contract.confirm_discard(round_number, quorum_certificate)
        self._blob_fetcher.blob_store.clear_namespace(self._contract.job_name, get_updates_namespace(round_number))

    def _validate_download(self, download: Future[Update], previous_model: Weights) -> tuple[str | None, str]:
        """Return the reason to refuse an update, or None, and the detail that only the local log may have."""
        job, torch_model = self._context.job, self._context.torch_model
        try:
            update = download.result()
            reason = validate_update(job, torch_model, previous_model, update, self._evaluator.held_out_samples)
        except MalformedError as error:
            return error.reason, str(error)
        except StoreError as error:
            return Reason(ReasonCode.UNAVAILABLE), str(error)
        except UserError as error:  # The update may have caused it, and must not stop the aggregator.
            return Reason(ReasonCode.MODEL_FAILS), str(error)
        return reason, str(reason)

    def _get_participation(self, round_record: RoundRecord) -> Participation:
        digests = {submission.client_index: submission.digest for submission in round_record.submissions}
        return Participation.from_submissions(self._client_organisations, round_record.selected, digests)

    def _load_state(self, round_record: RoundRecord) -> ServerState:
        """Return the server state before the round, under the rules version that the job's proposal names."""
        return ServerState.from_report(
            self._context.torch_model.layout,
            self._load_model(round_record.previous_model_digest),
            self._load_previous_report(round_record.round_number),
            self._context.record.proposal.rules_version,
        )

    def _load_updates(self, round_record: RoundRecord, state: ServerState) -> RoundUpdates:
        """Return the round's permitted updates as the input of `compute_round`."""
        updates = {
            submission.client_index: self._fetch_update(round_record, submission, state.model, holders)
            for submission, holders in _list_permitted_submissions(round_record)
        }
        return PlaintextUpdates(state.layout, updates, self._get_participation(round_record))

    def _fetch_update(
        self,
        round_record: RoundRecord,
        submission: Submission,
        previous_model: Weights,
        holders: list[str],
        retry_until: float = 0,
    ) -> Update:
        """Return the decoded update of `submission`. `holders` and `retry_until` are as in `BlobFetcher`."""
        cache_key = round_record.round_number, submission.client_index
        if cache_key not in self._cached_updates:
            blob_key, max_bytes = self._get_update_key(round_record, submission), self._context.job_spec.max_file_bytes
            content = self._blob_fetcher.fetch_content(blob_key, max_bytes, holders, retry_until)
            label = make_label(self._contract.job_name, round_record.round_number, submission.client_index)
            self._cached_updates[cache_key] = decode_update(
                self._context.torch_model.layout, previous_model, content, label, submission.sample_count
            )
        return self._cached_updates[cache_key]

    def _get_update_key(self, round_record: RoundRecord, submission: Submission) -> BlobKey:
        return BlobKey(self._contract.job_name, get_updates_namespace(round_record.round_number), submission.digest)

    def _load_previous_report(self, round_number: int) -> AggregationReport | None:
        """Return the attested report of the round before `round_number`, or None for round 1."""
        if round_number == 1:
            return None
        cached_round_number, digest = self._cached_report_digest
        if cached_round_number != round_number - 1:
            digest = self._contract.get_final_round(round_number - 1).result.report_digest
        return AggregationReport.from_bytes(bytes(self._fetch_model_blob(digest)))

    def _load_model(self, digest: str) -> Weights:
        if not self._cached_model or self._cached_model[0] != digest:
            self._cached_model = digest, self._context.read_model(self._fetch_model_blob(digest))
        return self._cached_model[1]

    def _fetch_model_blob(self, digest: str) -> BytesLike:
        """Return a model or a report, from the local store or any other that may have it."""
        key, context = BlobKey(self._contract.job_name, MODELS, digest), self._context
        return self._blob_fetcher.fetch_content(key, context.job_spec.max_file_bytes, context.record.model_holders)

    def _select_next_clients(self, round_number: int) -> list[int]:
        """Return the client indices that are sampled for the round after `round_number`; none after the last."""
        job, sample_clients = self._context.job, get_rules(self._context.job_spec.rules_version).sample_clients
        return sample_clients(job, round_number + 1, self._client_organisations) if round_number < job.rounds else []


def _list_permitted_submissions(round_record: RoundRecord) -> Iterator[tuple[Submission, list[str]]]:
    """Yield each permitted submission with the organisations that accepted it, which must therefore serve its file."""
    for submission in round_record.submissions:
        if submission.client_index in round_record.permitted:
            ballots = round_record.ballots.items()
            holders = [
                organisation for organisation, ballot in ballots if submission.client_index not in ballot.refused
            ]
            yield submission, holders
