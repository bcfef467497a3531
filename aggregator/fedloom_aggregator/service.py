"""The aggregator's entry point: it serves the organisation's store, and votes in every job that it approved."""

import re
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.ledger.anchor import Anchorer
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract
from fedloom.ledger.membership import Membership
from fedloom.ledger.profile import Profile
from fedloom.ledger.records import JobRecord, JobStatus
from fedloom.ledger.store.blob_store import BlobStore
from fedloom.ledger.store.discovery import RemoteStores
from fedloom.ledger.store.server import serve_store
from fedloom.service.config import AggregatorConfig, load_config
from fedloom.service.data_limits import check_table_sources
from fedloom.service.job_watcher import JobWatcher
from fedloom.training.adversary import AdversaryFactory, build_adversary
from fedloom_aggregator.access_control import LedgerAccessPolicy
from fedloom_aggregator.blob_fetcher import BlobFetcher
from fedloom_aggregator.budget_declarations import BudgetDeclarations
from fedloom_aggregator.job_handler import AggregatorJobHandler
from fedloom_aggregator.metrics_replicator import MetricsReplicator

_HOSTED_JOB_PATTERN = re.compile(r"run-[0-9a-f]{12}-[0-9a-f]{12}")
"""The names of the jobs of `fedloom run`, which starts aggregators of its own for them."""

_IGNORED_EVENTS = ("Measure", "Discard", "Purge")
"""Events that make no vote due."""


def run_service(config_path: Path, adversary_factory: AdversaryFactory | None = None) -> None:
    """Run the aggregator that the file at `config_path` configures, until interrupted.

    `adversary_factory` is needed only for an experiment, whose configuration sets `attack` to measure its success.
    """
    config = load_config(AggregatorConfig, config_path)
    check_table_sources(config)
    adversary = build_adversary(config.attack, adversary_factory)
    profile = Profile.load(config.identity)
    if profile.connection.role != "aggregator":
        raise UserError(f"{config.identity} has the role {profile.connection.role}. Name an aggregator's identity.")
    client = Client(profile)
    blob_store = BlobStore(config.store_directory)
    membership = Membership(client, config.identity)
    remote_stores = RemoteStores(profile, membership, config.stores)
    blob_fetcher = BlobFetcher(blob_store, remote_stores)
    replicator = MetricsReplicator(client, blob_store, remote_stores)
    access_policy = LedgerAccessPolicy(client, blob_fetcher, BudgetDeclarations(config.store_directory))
    anchorer = Anchorer(client, config.anchor.rpc, config.anchor.key, config.anchor.every) if config.anchor else None

    def publish_status(status: JobStatus) -> None:
        access_policy.cache_status(status)
        replicator.handle_status(status)
        if anchorer:
            anchorer.handle_status(status)

    def create_handler(contract: Contract, record: JobRecord) -> AggregatorJobHandler | None:
        if not config.jobs and _HOSTED_JOB_PATTERN.fullmatch(contract.job_name):
            return None
        return AggregatorJobHandler(contract, record, config, blob_fetcher, publish_status, adversary)

    with membership, replicator, serve_store(config.listen, profile, blob_store, access_policy, membership):
        JobWatcher(client, config, create_handler, _IGNORED_EVENTS, replicator.handle_event).run_forever()
