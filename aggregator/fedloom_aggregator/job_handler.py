"""An aggregator's part in a job: deciding from the job's status which vote is due."""

import logging
from collections.abc import Callable
from functools import cached_property

from fedloom.ledger.contract import Contract
from fedloom.ledger.records import JobRecord, JobStatus, RoundRecord
from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.client import StoreError
from fedloom.protocol.round_closing import find_closing_obstacle
from fedloom.protocol.seeded_start import describe_false_claim, find_start_mismatch
from fedloom.service.config import AggregatorConfig
from fedloom.service.job_context import JobContext, create_job_context
from fedloom.service.job_watcher import IDLE_SECONDS
from fedloom.service.stall_detector import StallDetector
from fedloom.training.adversary import Adversary
from fedloom_aggregator.blob_fetcher import BlobFetcher
from fedloom_aggregator.held_out_evaluator import HeldOutEvaluator
from fedloom_aggregator.phase_timer import POLL_SECONDS, PhaseTimer
from fedloom_aggregator.pool_assembler import PoolAssembler, purge_pool_chunks
from fedloom_aggregator.round_backlog import RoundBacklog
from fedloom_aggregator.round_processor import RoundProcessor
from fedloom_aggregator.secure_round import SecureRoundProcessor

log = logging.getLogger("fedloom")

_STALL_SECONDS = 10


class AggregatorJobHandler:
    """The aggregator's `JobHandler`. It decides what is due, and a `RoundProcessor` does the work on the updates.

    `on_status` is called with every status. The model and the evaluation data are loaded on first use, because neither
    a finished job nor the purge of its pool needs them.
    """

    def __init__(
        self,
        contract: Contract,
        record: JobRecord,
        config: AggregatorConfig,
        blob_fetcher: BlobFetcher,
        on_status: Callable[[JobStatus], None],
        adversary: Adversary | None,
    ) -> None:
        self._contract = contract
        self._record = record
        self._config = config
        self._blob_fetcher = blob_fetcher
        self._on_status = on_status
        self._adversary = adversary
        self._organisation = contract.organisation
        self._backlog = RoundBacklog(blob_fetcher.blob_store, contract.job_name, record.round_number)
        self._has_unpurged_pool = record.proposal.pool.enabled
        self._stall_detector = StallDetector(contract)
        blob_fetcher.blob_store.delete_partial_files(contract.job_name)

    def handle_status(self, status: JobStatus) -> float | None:
        """Cast the vote that is due in the open round. If none is, process one final round from the backlog."""
        self._on_status(status)
        job, open_round = status.job, _get_open_round(status)
        has_ended, has_departed = job.phase == "ended", self._organisation in job.departed
        if self._has_unpurged_pool and (has_ended or has_departed):
            self._blob_fetcher.blob_store.purge_pool(self._contract.job_name)
            if has_ended:
                purge_pool_chunks(self._contract)
                self._has_unpurged_pool = False
        if has_departed:
            return None if has_ended else IDLE_SECONDS
        if (open_round and self._cast_due_vote(job, open_round)) or self._process_final_round(job):
            return 0
        if has_ended:
            return IDLE_SECONDS if open_round or self._backlog else None
        if message := self._stall_detector.describe_stall(status, _STALL_SECONDS):
            log.warning("Job %s: %s", self._contract.job_name, message)
        return POLL_SECONDS

    def _cast_due_vote(self, job: JobRecord, round_record: RoundRecord) -> bool:
        """Cast the vote that is due in the open round's phase, and return whether one was."""
        if round_record.phase == "submit":
            return self._vote_close_on_timeout(job, round_record)
        if not self._round_processor.advance_reveals(job, round_record):
            return False  # The event of this organisation's own reveal triggers the next call.
        if round_record.phase == "permit":
            if self._organisation in round_record.ballots:
                return self._vote_freeze_on_timeout(job, round_record)
            self._round_processor.validate_updates(round_record)
            return True
        if round_record.phase == "attest" and self._organisation not in round_record.attestations:
            return self._attest_round(job, round_record)
        return False

    def _vote_close_on_timeout(self, job: JobRecord, round_record: RoundRecord) -> bool:
        """Vote to end the `submit` phase without the missing nodes, if it has timed out with enough updates."""
        if self._organisation in round_record.close_votes:
            return False
        round_number, submitted = round_record.round_number, round_record.submitted
        missing_clients = set(round_record.awaited) - set(submitted)
        pending_organisations = {
            participant.organisation
            for participant in self._record.participants
            if participant.client_index in missing_clients and participant.organisation not in job.departed
        }
        has_timed_out = self._phase_timer.check_timeout((round_number, "submit"), pending_organisations)
        if not has_timed_out or find_closing_obstacle(job, round_record):
            return False
        min_updates = job.proposal.min_updates
        self._contract.vote_close(round_number, round_record.quorum_certificate, submitted=submitted[:min_updates])
        return True

    def _vote_freeze_on_timeout(self, job: JobRecord, round_record: RoundRecord) -> bool:
        """Vote to end the `permit` phase without the missing ballots, if it has timed out with a quorum of ballots."""
        if len(round_record.ballots) < job.quorum or self._organisation in round_record.freeze_votes:
            return False
        pending_organisations = set(job.active_members) - round_record.ballots.keys()
        if not self._phase_timer.check_timeout((round_record.round_number, "permit"), pending_organisations):
            return False
        self._contract.vote_freeze(round_record.round_number, ballots=sorted(round_record.ballots)[: job.quorum])
        return True

    def _attest_round(self, job: JobRecord, round_record: RoundRecord) -> bool:
        """Attest the round and return True. Return False in round 0 if the start is false or the pool is unsealed."""
        if round_record.round_number:
            self._round_processor.attest_round(round_record)
            return True
        if not self._is_start_acceptable:
            return False
        pool_digest = self._pool_assembler.seal_pool(job) if job.proposal.pool.enabled else ""
        if pool_digest is None:
            return False
        self._round_processor.attest_initial_model(pool_digest)
        return True

    def _process_final_round(self, job: JobRecord) -> bool:
        """Process the backlog's newest final round, and return whether there was one.

        That discards the round that leaves the retention window, attests if the quorum formed without this
        organisation, and copies the round's result and updates to the local store.
        """
        if (round_number := self._backlog.get_next_round(job.round_number)) is None:
            return False
        final_round, federation = self._contract.get_final_round(round_number), self._context.job.federation
        if federation.keep_rounds and round_number > federation.keep_rounds:
            self._round_processor.discard_updates(round_number - federation.keep_rounds)
        if round_number:
            has_inputs = federation.is_round_retained(round_number, job.round_number)
        else:
            has_inputs = job.phase != "ended"  # Round 0 attests the pool, which is purged when the job ends.
        try:
            if has_inputs and self._organisation not in final_round.attestations:
                self._attest_round(job, final_round)
            self._round_processor.adopt_result(final_round)
            if has_inputs:
                self._round_processor.replicate_updates(final_round)
        except StoreError as error:
            job_name = self._contract.job_name
            log.warning("Job %s, round %d: a file is unavailable, will retry: %s", job_name, round_number, error)
            self._backlog.postpone_round()
        else:
            self._backlog.complete_round()
        return True

    @cached_property
    def _context(self) -> JobContext:
        return create_job_context(self._record, self._config, self._adversary)

    @cached_property
    def _phase_timer(self) -> PhaseTimer:
        deadline, min_deadline = self._context.job.federation.deadline, self._config.min_deadline
        if deadline < min_deadline:
            job_name = self._contract.job_name
            log.warning(
                "Job %s: its deadline of %g s is raised to min_deadline, %g s", job_name, deadline, min_deadline
            )
        return PhaseTimer(max(deadline, min_deadline), self._blob_fetcher)

    @cached_property
    def _is_start_acceptable(self) -> bool:
        """Whether the initial model is the one that the seed gives, or the job does not claim so."""
        job_spec, job_name = self._context.job_spec, self._contract.job_name
        if job_spec.start != "seed":
            return True
        key = BlobKey(job_name, MODELS, self._record.proposal.model_digest)
        content = self._blob_fetcher.fetch_content(key, job_spec.max_file_bytes, self._record.model_holders)
        if mismatch := find_start_mismatch(job_spec, self._context.torch_model.source, content):
            log.error("Job %s: round 0 is not attested. %s", job_name, describe_false_claim(mismatch))
        return not mismatch

    @cached_property
    def _round_processor(self) -> RoundProcessor:
        evaluator = HeldOutEvaluator(self._contract, self._context, self._blob_fetcher, self._config)
        processor_type = SecureRoundProcessor if self._context.job.privacy.secret_shared else RoundProcessor
        return processor_type(self._contract, self._context, self._blob_fetcher, evaluator)

    @cached_property
    def _pool_assembler(self) -> PoolAssembler:
        return PoolAssembler(self._contract, self._context, self._blob_fetcher, self._phase_timer)


def _get_open_round(status: JobStatus) -> RoundRecord | None:
    """Return the round that still accepts votes, if any.

    A training round that was in its `attest` phase when the job ended can still become final.
    """
    round_record = status.round_record
    if round_record and status.job.phase == "ended":
        return round_record if round_record.round_number > 0 and round_record.phase == "attest" else None
    return round_record
