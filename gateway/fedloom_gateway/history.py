"""Incremental loading of one job's final rounds."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from fedloom.aggregation import AggregationReport
from fedloom.ledger.contract import MAX_PAGE_SIZE, Contract
from fedloom.ledger.records import RoundRecord
from fedloom.ledger.store.client import StoreClient
from fedloom.tensors.weights import Layout
from fedloom_gateway.cache import RoundCache
from fedloom_gateway.counts_loader import CountsLoader
from fedloom_gateway.jobs import JobSnapshot
from fedloom_gateway.rounds import CurvePoint, RoundDetail, RoundStatistics, build_round_detail

ParsedT = TypeVar("ParsedT")

_parse_layout = Layout.model_validate_json

_REPORT_RETRY_SECONDS = 2
_HEADLINE_WINDOW, _ENDED_HEADLINE_WINDOW = 50, 2
"""The number of rounds among which the headline round is chosen. Metrics can lag many short rounds behind."""


class RoundHistory:
    """One job's final rounds. Each is loaded once, and again only after a late vote, late metrics or a late report."""

    def __init__(self, contract: Contract, store: StoreClient, cache: RoundCache) -> None:
        self._contract, self._store, self._cache = contract, store, cache
        self.statistics = RoundStatistics()
        self.parameter_names: tuple[str, ...] = ()
        self._counts_loader = CountsLoader(contract.job_name, cache)
        self._reporter_counts: dict[int, int] = {}
        """For the last `_HEADLINE_WINDOW` rounds with metrics, the number of organisations with figures."""
        self.round_count = 0
        """Rounds 1 to `round_count` are in the cache."""
        self._stale_rounds: set[int] = set()
        self._missing_report_digests: dict[int, str] = {}
        """By round number, the digests of aggregation reports that the store has not returned."""
        self._next_retry_time = 0.0
        self._initial_load_done = False
        self._lock = threading.RLock()

    def list_rounds_json(self, first_round: int, last_round: int) -> list[str]:
        """Return the loaded rounds from `first_round` to `last_round` inclusive, as JSON."""
        return self._cache.list_rounds_json(self._contract.job_name, first_round, min(last_round, self.round_count))

    def get_round(self, round_number: int) -> RoundDetail | None:
        """Return a round, or None if it has not been loaded."""
        return next(map(RoundDetail.model_validate_json, self.list_rounds_json(round_number, round_number)), None)

    def get_headline_round(self, snapshot: JobSnapshot) -> RoundDetail | None:
        """Return the round whose metrics stand for the job, or None if no round is loaded.

        Of the last rounds with metrics, it is the newest with the most organisations' figures, so that whoever reports
        first does not set the headline alone.
        """
        reporter_counts = dict(self._reporter_counts)
        window = _ENDED_HEADLINE_WINDOW if snapshot.record.termination_reason else _HEADLINE_WINDOW
        candidates = sorted(reporter_counts, reverse=True)[:window]
        return self.get_round(max(candidates, key=reporter_counts.__getitem__, default=self.round_count))

    def compute_curve(self, max_point_count: int) -> list[CurvePoint]:
        """Return the metrics and rejection counts by round, downsampled to at most `max_point_count` points."""
        return self._cache.compute_curve(self._contract.job_name, max(1, math.ceil(self.round_count / max_point_count)))

    def invalidate_round(self, round_number: int) -> None:
        """Schedule a loaded round to be reloaded. Any other `round_number` is ignored."""
        with self._lock:
            if 1 <= round_number <= self.round_count:
                self._stale_rounds.add(round_number)

    def load_required_rounds(self, snapshot: JobSnapshot) -> None:
        """Complete the initial load, and load an ended job's last rounds. A running job's latest may remain absent."""
        while self.round_count < snapshot.summary.final_round_count and (
            snapshot.record.termination_reason or not self._initial_load_done
        ):
            if not self.load_next_page(snapshot):
                break

    def load_next_page(self, snapshot: JobSnapshot) -> bool:
        """Load one page of new or stale rounds, and return whether there were any."""
        with self._lock:
            final_count = max(snapshot.summary.final_round_count, self.round_count)
            self._initial_load_done |= self.round_count == final_count
            self._stale_rounds |= self._counts_loader.retry_missing_files(self._store)
            if self.round_count < final_count:
                recent_stale = (number for number in self._stale_rounds if number > final_count - MAX_PAGE_SIZE // 2)
                first_round = min([self.round_count + 1, *recent_stale])
                last_round = min(final_count, first_round + MAX_PAGE_SIZE - 1)
            elif self._stale_rounds or self._retry_missing_reports():
                first_round = min(self._stale_rounds)
                last_round = max(number for number in self._stale_rounds if number < first_round + MAX_PAGE_SIZE)
            else:
                return False
            page = self._contract.list_rounds(first_round, last_round - first_round + 1)
            final_records = [record for record in page if record.result]
            fetch = snapshot.is_member and self._store.is_reachable()
            for record in final_records:
                self._cache_round(snapshot, record, fetch)
            self._initial_load_done |= self.round_count == final_count
            return bool(final_records)

    def _cache_round(self, snapshot: JobSnapshot, record: RoundRecord, fetch: bool) -> None:
        job_spec, round_number = snapshot.parsed.job_spec, record.round_number
        needs_layout = not self.parameter_names
        if job_spec and needs_layout and (layout := self._load_blob(_parse_layout, job_spec.layout_digest, fetch)):
            self.parameter_names = layout.parameters
            self._stale_rounds.update(range(1, self.round_count + 1))
        report_digest = record.result.report_digest if record.result else ""
        report = self._load_blob(AggregationReport.from_bytes, report_digest, fetch)
        counts = self._counts_loader.load_counts(record, is_member=snapshot.is_member, fetch=fetch)
        detail = build_round_detail(snapshot, record, report, counts, self.parameter_names)
        previous_detail = self.get_round(round_number)
        self._cache.put_round(self._contract.job_name, detail)
        self.statistics.add_round(detail, previous_detail)
        if detail.metrics:
            self._reporter_counts[round_number] = sum(map(bool, detail.metrics_by_organisation.values()))
            if len(self._reporter_counts) > _HEADLINE_WINDOW:
                del self._reporter_counts[min(self._reporter_counts)]
        self.round_count = max(self.round_count, round_number)
        self._stale_rounds.discard(round_number)
        self._missing_report_digests.pop(round_number, None)
        if not detail.has_report and snapshot.is_member:
            self._missing_report_digests[round_number] = report_digest

    def _load_blob(self, parse: Callable[[bytes], ParsedT], digest: str, fetch: bool) -> ParsedT | None:
        """Apply `parse` to the blob with `digest`. Return None if it is unavailable or malformed."""
        content = self._cache.get_blob(self._contract.job_name, digest, fetch=fetch)
        with suppress(ValueError):
            return parse(content or b"")
        return None

    def _retry_missing_reports(self) -> bool:
        """Request one missing report, at most every `_REPORT_RETRY_SECONDS`, and return whether any round is stale.

        If the store returns that report it may have the others too, so all their rounds become stale.
        """
        if self._missing_report_digests and time.monotonic() > self._next_retry_time:
            self._next_retry_time = time.monotonic() + _REPORT_RETRY_SECONDS
            # A draw from the global generator would change a seeded model that another thread is building.
            digest = secrets.choice(list(self._missing_report_digests.values()))
            if self._load_blob(AggregationReport.from_bytes, digest, fetch=True):
                self._stale_rounds |= self._missing_report_digests.keys()
        return bool(self._stale_rounds)
