"""An organisation's use of its held-out data: the accuracy test, the target accuracy and each round's metrics."""

import json
import logging

from fedloom.data.samples import Samples
from fedloom.data.sources import read_held_out
from fedloom.job.source import DataSource
from fedloom.ledger.contract import Contract
from fedloom.ledger.records import FinalRound
from fedloom.ledger.store.blob_store import EXACT_METRICS, METRICS
from fedloom.metrics.counts import MIN_RELEASED_SAMPLES
from fedloom.metrics.disclosure import compute_releasable_counts
from fedloom.metrics.metrics_file import MetricsFile, encode_digest
from fedloom.service.config import AggregatorConfig, EvaluationSources
from fedloom.service.job_context import JobContext
from fedloom.tensors.weights import Weights
from fedloom.training.evaluation import evaluate_model
from fedloom_aggregator.blob_fetcher import BlobFetcher
from fedloom_aggregator.budget_declarations import BudgetDeclarations

log = logging.getLogger("fedloom")


class HeldOutEvaluator:
    """Holds the organisation's evaluation samples for one job, and releases what is derived from them."""

    def __init__(
        self, contract: Contract, context: JobContext, blob_fetcher: BlobFetcher, config: AggregatorConfig
    ) -> None:
        self._contract, self._context, self._blob_fetcher = contract, context, blob_fetcher
        self._budgets = BudgetDeclarations(config.store_directory)
        self._sources = config.datasets.get(context.job_spec.dataset_name, EvaluationSources())
        if context.job.federation.min_accuracy and not self._sources.held_out:
            log.warning("Job %s: no held-out data is configured, so the accuracy test is skipped", contract.job_name)
        self._drop_protected_data()
        self._held_out_samples = self._read_samples(self._sources.held_out, "held_out")
        self._target_samples = self._read_samples(self._sources.target, "target") or self._held_out_samples

    @property
    def held_out_samples(self) -> Samples | None:
        """The samples for the metrics and for the accuracy test of updates, or None if they may release nothing."""
        self._drop_protected_data()
        return self._held_out_samples

    def publish_metrics(self, round_record: FinalRound, model: Weights) -> None:
        """Store the metrics of `model`, the result of `round_record`, and post their digest unless that is done."""
        contract, context, round_number = self._contract, self._context, round_record.round_number
        if not (samples := self.held_out_samples) or contract.organisation in round_record.metrics:
            return

        def store_counts(namespace: str, counts: dict[str, list[int]], exact_digest: str | None = None) -> str:
            metrics_file = MetricsFile(
                job=contract.job_name,
                round=round_number,
                organisation=contract.organisation,
                counts=counts,
                exact_sha256=exact_digest,
            )
            return self._blob_fetcher.blob_store.add_blob(contract.job_name, namespace, metrics_file.to_bytes())

        outcomes = evaluate_model(context.torch_model, model, samples, context.adversary)
        class_count = context.job_spec.sample_schema.class_count
        exact_digest = store_counts(EXACT_METRICS, outcomes.compute_counts(class_count))
        digest = store_counts(METRICS, compute_releasable_counts(outcomes, class_count), exact_digest)
        contract.post_metrics(round_number, round_record.agreed[: context.record.quorum], counts=encode_digest(digest))

    def reaches_target_accuracy(self, model: Weights) -> bool:
        """Return whether the job has a `target_accuracy`, and `model` reaches it."""
        self._drop_protected_data()
        target_accuracy = self._context.job.target_accuracy
        if not target_accuracy or not self._target_samples:
            return False
        return bool(evaluate_model(self._context.torch_model, model, self._target_samples).accuracy >= target_accuracy)

    def _drop_protected_data(self) -> None:
        """Stop using the data if it is under a privacy budget. A node may declare its budget while the job runs."""
        sources, dataset_name = self._sources, self._context.job_spec.dataset_name
        if sources.public or not (sources.held_out or sources.target):
            return
        if (has_job_budget := self._context.job.privacy.budget) or self._budgets.has_dataset(dataset_name):
            log.warning(
                "Job %s: %s has a privacy budget, so the held-out data gives no metrics, accuracy test or target vote. "
                "If that data needs no protection, add `public = true` under [datasets.%s].",
                self._contract.job_name,
                "the job" if has_job_budget else "a node of this organisation",
                json.dumps(dataset_name),
            )
            self._sources, self._held_out_samples, self._target_samples = EvaluationSources(), None, None

    def _read_samples(self, source: DataSource | None, config_key: str) -> Samples | None:
        """Return the samples of `source`, or None if they are too few for any figure or vote to be released."""
        if not source:
            return None
        if len(samples := read_held_out(source, self._context.job_spec.sample_schema)) >= MIN_RELEASED_SAMPLES:
            return samples
        log.warning(
            "Job %s: `%s` is ignored, because it has %d samples. A released figure or vote needs at least %d.",
            self._contract.job_name,
            config_key,
            len(samples),
            MIN_RELEASED_SAMPLES,
        )
        return None
