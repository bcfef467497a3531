"""Benchmark of each gateway route, with a long job of a large model on the ledger."""

import random
import secrets
import sqlite3
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

import fedloom
from benchmarks.scripted_rounds import NODE, ScriptedParticipants
from benchmarks.tables import print_table
from fedloom.aggregation import AggregationReport
from fedloom.ledger.store.blob_store import METRICS, MODELS, BlobStore
from fedloom.ledger.store.client import StoreClient
from fedloom.metrics.metrics_file import MetricsFile, encode_digest
from fedloom.network import Network, enrolment, running
from fedloom.tensors.weights import compute_digest
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.tokens import TokenStore

READ_ROUTES = (
    "health",
    "me",
    "jobs",
    "jobs/{job}",
    "jobs/{job}/progress",
    "jobs/{job}/nodes",
    "jobs/{job}/rounds?limit=100&offset={round}",
    "jobs/{job}/rounds/{round}",
    "jobs/{job}/audit",
    "certificates",
    "log",
    "metrics",
    "openapi.json",
)
COUNTS = {"correct": [80] * 10, "total": [100] * 10}
LONG_JOB = {"rounds": 100_000, "data": {"dataset": "cifar10"}, "model": {"name": "resnet18"}}
SHORT_JOB = {"rounds": 2, "data": {"clients": 3}, "pool": {"alpha": 0.05}}


class TimedGatewayClient:
    """An admin's client of the first organisation's gateway, which records each call's duration by route."""

    def __init__(self, network: Network, stack: ExitStack) -> None:
        organisation, self.network = network.organisations[0], network
        self.config = GatewayConfig.from_file(network.directory / organisation / "gateway/gateway.toml")
        token = TokenStore(self.config.state_directory).create_token("Benchmark", "admin", 1)[1]
        headers = {"authorization": f"Bearer {token}"}
        self.api = stack.enter_context(
            httpx.Client(base_url=f"{network.get_gateway_url(organisation)}/api", headers=headers, timeout=600)
        )
        self.durations: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def record_duration(self, label: str) -> Iterator[None]:
        """Record the block's duration in milliseconds under `label`."""
        start_time = time.perf_counter()
        yield
        self.durations[label].append(1000 * (time.perf_counter() - start_time))

    def call_route(self, route: str, body: Any = None, **names: object) -> httpx.Response:
        """Call and time `route`: an HTTP method, a path template for `names`, and an optional remark."""
        method, path, *_ = route.split()
        sent: dict[str, Any] = {"content" if isinstance(body, bytes) else "json": body}
        with self.record_duration(route):
            return self.api.request(method, path.format(**names), **sent).raise_for_status()

    def propose_job(self, settings: dict[str, Any], remark: str = "") -> str:
        """Propose a job named like a hosted run, whose files the network's aggregators serve without voting on it."""
        name, nodes = f"run-{'0' * 12}-{secrets.token_hex(6)}", dict.fromkeys(self.network.organisations, 1)
        self.call_route(f"POST jobs {remark}".strip(), {"name": name, "nodes": nodes, "settings": settings})
        return name

    def pop_durations(self) -> dict[str, list[float]]:
        """Return and clear the recorded durations."""
        times, self.durations = self.durations, defaultdict(list)
        return times


def main(
    rounds: Annotated[int, typer.Option(min=2)] = 1000,
    client_count: Annotated[int, typer.Option("--seats", min=3, help="Clients per aggregation report.")] = 100,
    entries: Annotated[int, typer.Option(help="In the log.")] = 10_000,
    samples: Annotated[int, typer.Option(min=20, help="Of each read.")] = 50,
    fabric: Annotated[bool, typer.Option("--fabric", help="Use Fabric, not the embedded ledger.")] = False,
) -> None:
    """Commit a job's rounds through the contract, then time reads while it is idle and while more rounds arrive."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(running(directory / "network", embedded=not fabric, services=True))
        admin, organisation = TimedGatewayClient(network, stack), network.organisations[0]
        while not admin.api.get("health").json()["store"]:
            time.sleep(0.1)
        _fill_log(admin, entries)
        participants = ScriptedParticipants(
            network, job := admin.propose_job(LONG_JOB, "(the first, which loads torch)"), stack
        )
        participants.start_job()
        store = stack.enter_context(
            closing(StoreClient(participants.admins[0].client.profile, organisation, admin.config.store))
        )
        blob_store = BlobStore(network.directory / organisation / "store")

        def commit_round(round_number: int) -> None:
            flags = {client_index: (client_index % 7, 7 + client_index % 5) for client_index in range(client_count)}
            report = AggregationReport(
                round_number=round_number,
                accepted=tuple(range(1, client_count)),
                rejected={0: "An outlier"},
                flags=flags,
            )
            store.put_blob(job, MODELS, report.to_bytes())
            participants.commit_round(report)
            metrics_file = MetricsFile(job=job, round=round_number, organisation=organisation, counts=COUNTS)
            digest = blob_store.add_blob(job, METRICS, metrics_file.to_bytes())
            participants.post_metrics(0, round_number, encode_digest(digest))

        def time_reads() -> dict[str, list[float]]:
            generator = random.Random(1)
            for path in READ_ROUTES * samples:
                admin.call_route(f"GET {path}", job=job, round=generator.randint(1, rounds))
            return admin.pop_durations()

        for round_number in range(1, rounds + 1):
            commit_round(round_number)
        while not admin.api.get(f"jobs/{job}/rounds/{rounds}").json().get("metrics"):
            time.sleep(0.1)
        _time_other_routes(admin, job, directory, stack)
        other_durations, idle_durations, busy_durations = (
            admin.pop_durations(),
            time_reads(),
            stack.enter_context(ThreadPoolExecutor(1)).submit(time_reads),
        )
        while not busy_durations.done():
            commit_round(round_number := round_number + 1)
    print_table(
        f"Reads with {rounds:,} final rounds on the {network.kind} ledger, in ms: median and 95th percentile.",
        ["Route", "Job at rest", "Rounds arriving without pause"],
        (
            [route, _format_latency(times), _format_latency(busy_durations.result()[route])]
            for route, times in idle_durations.items()
        ),
    )
    medians = ([route, f"{statistics.median(times):.0f}", len(times)] for route, times in other_durations.items())
    print_table("The other routes.", ["Route", "Median, ms", "Calls"], medians)


def _fill_log(admin: TimedGatewayClient, entries: int) -> None:
    """Insert `entries` log rows in one transaction, because the gateway would sync each row to disk."""
    with closing(sqlite3.connect(admin.config.state_directory / "log.db")) as log, log:
        row = "INSERT INTO log VALUES (NULL, '2026-01-01T00:00:00Z', 'Ada', '', 'approve', ?, '', 'done')"
        log.executemany(row, ([f"job-{number}"] for number in range(entries)))


def _time_other_routes(admin: TimedGatewayClient, long_job: str, directory: Path, stack: ExitStack) -> None:
    reason = {"reason": "Timed"}
    for number in range(3):
        admin.call_route("GET jobs/{job}/model", job=long_job)
        model = admin.call_route("GET jobs/{job}/model?form=attested", job=long_job).content
        admin.call_route("PUT checkpoints/{sha256}", model, sha256=compute_digest(model))
        admin.call_route("GET log.csv")
        with admin.record_duration("GET events (until connected)"), admin.api.stream("GET", "events") as events:
            next(events.iter_lines())
        admin.call_route("POST jobs/{job}/decline", reason, job=admin.propose_job(SHORT_JOB))
        admin.call_route("POST jobs/{job}/approve", {"nodes": [NODE]}, job=(job := admin.propose_job(SHORT_JOB)))
        admin.call_route("POST jobs/{job}/start", job=job)
        admin.call_route("POST jobs/{job}/cancel", reason, job=job)
        ScriptedParticipants(admin.network, job := admin.propose_job({}), stack).start_job()
        admin.call_route("POST jobs/{job}/leave", reason, job=job)
        admin.call_route(
            "POST certificates", {"request": enrolment.create_request(directory / (node := f"ward-{number}"), node)}
        )
        admin.call_route("POST certificates/{node}/renew", {}, node=node)
        admin.call_route("POST certificates/{node}/revoke", node=node)
    trained = fedloom.run(SHORT_JOB, directory / "out", network=admin.network.directory).ledger_job
    with admin.record_duration("An audit, which replays the whole ledger"):
        admin.call_route("POST jobs/{job}/audit", job=trained)
        while admin.api.get(f"jobs/{trained}/audit").json()["state"] == "running":
            time.sleep(0.1)
    for part in ("pool", "audit/report", "audit/bundle") * 3:
        admin.call_route(f"GET jobs/{{job}}/{part}", job=trained)


def _format_latency(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} / {statistics.quantiles(times, n=20)[-1]:.1f}"


if __name__ == "__main__":
    typer.run(main)
