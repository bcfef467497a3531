"""`fedloom check`: testing a member's data and model against a job before approving it. No data leaves the machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from fedloom.common.config import read_toml
from fedloom.common.errors import UserError
from fedloom.common.formatting import format_count, format_list
from fedloom.data.samples import Samples, SampleSchema
from fedloom.data.sources import read_source
from fedloom.experiments.setup import read_checkpoint
from fedloom.job import PoolSettings
from fedloom.job.source import DataSource
from fedloom.ledger.records import JobRecord
from fedloom.protocol.job_description import describe_job
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.proposal_builder import build_job_spec
from fedloom.service.config import AggregatorConfig, NodeConfig, NodeEntry, load_config
from fedloom.service.data_limits import NodeDataset, check_table_sources
from fedloom.service.job_context import build_torch_model
from fedloom.service.node_budget import describe_budget, open_node_account, require_accounts
from fedloom.service.proposal_check import check_proposal
from fedloom.tensors.update import find_update_error, make_update
from fedloom.training import devices
from fedloom.training.evaluation import evaluate_model
from fedloom.training.loop import fit
from fedloom.training.torch_model import PREDICTION_BATCH_SIZE, TorchModel

_AnyConfig = NodeConfig | AggregatorConfig


def check_job(config_file: Path, job: str) -> Iterator[str]:
    """Check the node or aggregator configuration in `config_file` against `job`, yielding one line per finding.

    `job` is the path of a job file, or the name of a job on the ledger. A mismatch raises `UserError`.
    """
    config: _AnyConfig
    if "listen" in read_toml(config_file):
        config = load_config(AggregatorConfig, config_file)
    else:
        config = load_config(NodeConfig, config_file)
    is_file = job.endswith(".toml") or Path(job).is_file()
    record = None if is_file else _fetch_job(job, config)
    job_spec = JobSpec.from_proposal(record.proposal) if record else _build_job_spec(Path(job), config)
    min_deadline = config.min_deadline if isinstance(config, AggregatorConfig) else None
    yield from describe_job(job_spec, record, min_deadline).format_lines()
    yield ""
    check_table_sources(config, job_spec)
    model = build_torch_model(job_spec, config, job)
    yield f"Model {job_spec.model_name}: {model.source} has the job's tensors, {job_spec.model_bytes:,} bytes in all."
    if record:
        yield from check_proposal(record, job_spec, config)
    if isinstance(config, NodeConfig):
        require_accounts(config, config_file)
        for node in config.nodes:
            yield from _check_node(node, job, job_spec, model)
        return
    dataset_name = job_spec.dataset_name
    data = config.datasets.get(dataset_name)
    sources = [source for source in (data.held_out, data.target) if source] if data else []
    if not sources:
        yield f"There is no held-out data for {dataset_name!r}, so this organisation tests and measures nothing."
    for source in sources:
        samples, warnings = read_source(source, job_spec.sample_schema, held_out=True)
        if not samples:
            raise UserError(f"{source} gives no samples. Add some, or change hold_out.")
        yield from _describe_samples(source, job_spec.sample_schema, samples, warnings, "test")
        evaluate_model(model, model.get_weights(), samples[:PREDICTION_BATCH_SIZE])


def _build_job_spec(path: Path, config: _AnyConfig) -> JobSpec:
    settings = read_toml(path)
    checkpoint_path = model_table.get("start") if isinstance(model_table := settings.get("model"), dict) else None
    return build_job_spec(settings, config.models, read_checkpoint(str(checkpoint_path)) if checkpoint_path else None)[
        0
    ]


def _fetch_job(job: str, config: _AnyConfig) -> JobRecord:
    from fedloom.ledger.client import Client
    from fedloom.ledger.contract import Contract
    from fedloom.ledger.errors import Refused
    from fedloom.ledger.profile import Profile

    identity = config.nodes[0].identity if isinstance(config, NodeConfig) else config.identity
    with Client(Profile.load(identity)) as client:
        try:
            return Contract(client, job).get_job()
        except Refused as error:
            raise UserError(
                f"{job!r} is neither a file nor a job on the ledger ({error.reason}). Check the name."
            ) from error


def _check_node(node: NodeEntry, job_name: str, job_spec: JobSpec, model: TorchModel) -> Iterator[str]:
    """Read the node's data under its limits, train two steps, and describe its pool contribution."""
    account = open_node_account(node, node.identity.name, job_name, job_spec, model)
    dataset = NodeDataset(node, str(node.identity), job_spec)
    samples, settings = dataset.samples, job_spec.train.model_copy(update={"steps": 2})
    yield from _describe_samples(dataset.source, job_spec.sample_schema, samples, dataset.warnings, "train")
    if (
        dataset.batch_minimum
        and not account
        and (settings.batch_size < node.min_samples_per_update or job_spec.pool.alpha)
    ):
        minimum = format_count(node.min_samples_per_update, "sample")
        yield f"  It extends each batch to at least {minimum} of its own (min_samples_per_update)."
    initial_weights = model.get_weights()
    with devices.limit_threads(1):
        trained_weights = fit(model, initial_weights, samples, settings, seed=0, batch_minimum=dataset.batch_minimum)
    if reason := find_update_error(
        model.layout, initial_weights, make_update(model.layout, initial_weights, trained_weights, len(samples))
    ):
        raise UserError(f"After two steps of training, the update would be refused: {reason}.")
    yield "  Two steps of training gave a valid update."
    if account:
        yield describe_budget(account, job_spec.train, len(samples))
    elif job_spec.pool.alpha:
        yield _describe_contribution(node, dataset, job_spec.pool)


def _describe_contribution(node: NodeEntry, dataset: NodeDataset, pool: PoolSettings) -> str:
    if pool.alpha > node.max_alpha:
        return (
            f"  The job asks for α = {pool.alpha}, above this node's max_alpha of {node.max_alpha}: it gives nothing."
        )
    contribution = dataset.select_contribution(b"")  # The secret changes which rows are given, not how many.
    if reason := dataset.find_pool_refusal(contribution):
        return f"  It gives nothing to the pool: {reason}."
    samples_text, preposition = format_count(len(contribution), "sample"), "with" if pool.labels else "without"
    return f"  It gives {samples_text} to the pool, {preposition} labels, which every member can read."


def _describe_samples(
    source: DataSource, schema: SampleSchema, samples: Samples, warnings: list[str], use: Literal["train", "test"]
) -> Iterator[str]:
    yield f"{source}: {format_count(len(samples), 'sample')} to {use} on."
    if schema.class_count > 1:
        counts = zip(schema.class_labels, np.bincount(samples.labels, minlength=schema.class_count), strict=True)
        yield f"  By class: {format_list([f'{name}: {count:,}' for name, count in counts])}."
    yield from (f"  {warning}." for warning in warnings)
