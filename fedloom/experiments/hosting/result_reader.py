"""Reading a hosted job's results from the ledger and the stores, as the organisations' admins."""

import time
from collections.abc import Mapping

from fedloom.aggregation import AggregationReport
from fedloom.experiments.divergence import CentralisedBaseline
from fedloom.experiments.hosting.ledger_waiter import LedgerWaiter
from fedloom.experiments.setup import Experiment
from fedloom.ledger.contract import Contract
from fedloom.ledger.records import Outcome, PoolRecord, RoundRecord
from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.ledger.store.exact_counts import read_exact_counts
from fedloom.metrics import Counts
from fedloom.metrics.counts import MIN_RELEASED_SAMPLES
from fedloom.metrics.rejection_reasons import describe_ballot_reason
from fedloom.metrics.results import PoolResult, RoundResult
from fedloom.metrics.round_summary import summarise_round
from fedloom.tensors import weights
from fedloom.training.evaluation import evaluate_model

_STRAGGLER_SECONDS = 5
"""How long after a round is final the stores of the organisations that have posted no metrics are first probed."""


class ResultReader:
    """Turns each final round into the `RoundResult` that a simulation of the same job would record."""

    def __init__(
        self,
        experiment: Experiment,
        contract: Contract,
        stores: Mapping[str, StoreClient],
        max_file_bytes: int,
        waiter: LedgerWaiter,
    ) -> None:
        self._experiment = experiment
        self._contract = contract
        self._stores = stores
        self._max_file_bytes = max_file_bytes
        self._waiter = waiter
        self._unreachable: set[str] = set()
        """Organisations whose metrics are not waited for, until they attest a round again."""
        self._round_started_at = time.perf_counter()

    def read_round(
        self, round_number: int, baseline: CentralisedBaseline | None
    ) -> tuple[RoundResult, bytes, AggregationReport] | None:
        """Wait for the round to be final, and return its result, model file and report; None if the job ends first."""
        round_record = self._waiter.wait_until(lambda: self._poll_final_round(round_number))
        if not (outcome := round_record.result):
            return None
        model_content, report = self._waiter.wait_until(lambda: self._fetch_result_blobs(round_record, outcome))
        model = weights.from_bytes(model_content)
        divergence = baseline.compute_divergence(round_number, model) if baseline else None
        round_record = self._wait_for_metrics(round_number)
        counts = {
            organisation: self._get_counts(organisation, round_record, model)
            for organisation in self._experiment.held_out
        }
        started_at, self._round_started_at = self._round_started_at, time.perf_counter()
        summary = summarise_round(
            selected=round_record.selected, refused=round_record.refused, report=report, counts=counts
        )
        round_result = summary.to_round_result(
            round_number=round_number,
            seconds=self._round_started_at - started_at,
            model_sha256=outcome.model_digest,
            weight_divergence=divergence,
            attested=round_record.agreed,
            dissenters=round_record.dissenters,
            one_sided_exclusions=round_record.one_sided_exclusions,
        )
        return round_result, model_content, report

    def _poll_final_round(self, round_number: int) -> RoundRecord | None:
        """Return the round if it is final, the unfinished last round if the job has ended, and None otherwise."""
        status = self._contract.get_status()
        if status.job.round_number > round_number:
            return self._contract.get_final_round(round_number)
        return status.round_record if status.job.phase == "ended" else None

    def _fetch_result_blobs(self, round_record: RoundRecord, outcome: Outcome) -> tuple[bytes, AggregationReport]:
        """Download the model file and the report from the first organisation that attested them and serves them."""
        errors = []
        for organisation in round_record.agreed:
            store, job_name = self._stores[organisation], self._contract.job_name
            try:
                model_content, report_content = (
                    store.get_blob(BlobKey(job_name, MODELS, digest), self._max_file_bytes)
                    for digest in (outcome.model_digest, outcome.report_digest)
                )
                return model_content, AggregationReport.from_bytes(report_content)
            except StoreError as error:
                errors.append(error)
        raise errors[0]

    def _wait_for_metrics(self, round_number: int) -> RoundRecord:
        """Return the final round once every reachable organisation has posted its metrics, or at the job's deadline.

        An organisation with too few held-out samples posts none, so its attestation is waited for instead.
        """
        probe_at = time.monotonic() + _STRAGGLER_SECONDS
        timeout_at = probe_at + self._experiment.job.federation.deadline

        def poll_round() -> RoundRecord | None:
            round_record = self._contract.get_final_round(round_number)
            finished = {
                organisation
                for organisation, sample_indices in self._experiment.held_out.items()
                if organisation
                in (round_record.metrics if len(sample_indices) >= MIN_RELEASED_SAMPLES else round_record.attestations)
            }
            self._unreachable -= round_record.attestations.keys()
            pending = self._stores.keys() - finished - self._unreachable
            if time.monotonic() > probe_at:
                self._unreachable |= {name for name in pending if not self._stores[name].is_reachable()}
            return None if pending - self._unreachable and time.monotonic() < timeout_at else round_record

        return self._waiter.wait_until(poll_round)

    def _get_counts(self, organisation: str, round_record: RoundRecord, model: weights.Weights) -> Counts:
        """Return the exact counts from the organisation's own store.

        If it has none, evaluate `model` on its held-out samples here, so that accuracy covers the whole test set.
        """
        experiment = self._experiment
        counts = read_exact_counts(self._stores[organisation], self._contract.job_name, round_record, organisation)
        class_count, sample_indices = experiment.schema.class_count, experiment.held_out[organisation]
        if counts and len(counts.get("total", ())) == class_count:
            return counts
        if not len(sample_indices):
            return {}
        evaluation = evaluate_model(
            experiment.torch_model, model, experiment.test[sample_indices], experiment.adversary
        )
        return evaluation.compute_counts(class_count)


def describe_pool(pool: PoolRecord, digest: str, client_count: int) -> PoolResult:
    """Summarise a sealed pool: each accepted client's sample count, and why each other client contributed nothing."""
    offers = {offer.client_index: offer for offer in pool.offers}
    reasons = {index: reason for ballot in pool.ballots.values() for index, reason in ballot.refused.items()}
    reasons |= {index: offer.refusal for index, offer in offers.items() if offer.refusal}
    sample_counts = {str(index): offers[index].sample_count for index in pool.accepted}
    withheld = {
        str(index): describe_ballot_reason(reasons.get(index, "it did not deliver in time"))
        for index in range(client_count)
        if index not in pool.accepted
    }
    return PoolResult(sha256=digest, samples=sum(sample_counts.values()), given=sample_counts, withheld=withheld)
