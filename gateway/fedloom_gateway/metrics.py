"""Prometheus metrics. No label holds free text."""

import time
from collections import Counter
from collections.abc import Iterator

from fastapi.routing import APIRoute
from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedloom_gateway.mirror import LedgerMirror


class GatewayCollector(Collector):
    """Collects one gateway's metrics in a registry of its own."""

    def __init__(self, mirror: LedgerMirror) -> None:
        self._mirror, self._registry = mirror, CollectorRegistry()
        self._registry.register(self)
        self.request_seconds = Histogram(
            "fedloom_request_seconds", "Time until a response starts.", ("route", "status"), registry=self._registry
        )

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges of the ledger, the store and the jobs."""
        mirror = self._mirror
        yield GaugeMetricFamily("fedloom_ledger_up", "Whether our peers are reachable.", mirror.is_healthy)
        yield GaugeMetricFamily("fedloom_store_up", "Whether our store is reachable.", mirror.is_store_reachable)
        jobs = mirror.list_jobs() if mirror.is_healthy else []
        phases = GaugeMetricFamily("fedloom_jobs", "Jobs on the ledger, by phase.", labels=["phase"])
        for phase, job_count in Counter(job.snapshot.record.phase for job in jobs).items():
            phases.add_metric([phase], job_count)
        # Prometheus reserves the label `job`.
        rounds = GaugeMetricFamily("fedloom_final_rounds", "Final rounds of each running job.", labels=["name"])
        rejected = GaugeMetricFamily("fedloom_rejected_updates", "Rejections in each running job.", labels=["name"])
        dissents = GaugeMetricFamily("fedloom_dissents", "Dissents in each running job.", labels=["name"])
        scores = GaugeMetricFamily("fedloom_model_score", "Latest evaluation metrics.", labels=["name", "metric"])
        for job in (job for job in jobs if job.snapshot.record.phase == "running"):
            job_name, history = job.contract.job_name, job.history
            rounds.add_metric([job_name], job.snapshot.summary.final_round_count)
            rejected.add_metric([job_name], history.statistics.rejected.total())
            dissents.add_metric([job_name], history.statistics.dissented.total())
            headline = history.get_headline_round(job.snapshot)
            for metric_name, value in headline.metrics.items() if headline else ():
                scores.add_metric([job_name, metric_name], value)
        yield from (phases, rounds, rejected, dissents, scores)


class TimingMiddleware:
    """Records the time until each response starts, by route name and status code."""

    def __init__(self, app: ASGIApp, collector: GatewayCollector) -> None:
        self._app, self._collector = app, collector

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def send_with_timing(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope.get("route")
                route_name = route.name if isinstance(route, APIRoute) else "other"
                histogram = self._collector.request_seconds.labels(route_name, message["status"])
                histogram.observe(time.perf_counter() - start_time)
            await send(message)

        await self._app(scope, receive, send_with_timing)
