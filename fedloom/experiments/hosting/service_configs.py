"""Splitting an experiment into each organisation's own files: its samples and its services' configuration."""

import math
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from fedloom.common.files import write_atomically
from fedloom.common.processes import get_cpu_count
from fedloom.data.samples import Samples
from fedloom.experiments.hosting.launcher import HostedService
from fedloom.experiments.setup import Experiment
from fedloom.job import is_function_reference
from fedloom.job.privacy import NodeBudget
from fedloom.job.source import DataSource
from fedloom.network import Network
from fedloom.protocol.job_spec import JobSpec, get_public_name
from fedloom.service.config import AggregatorConfig, EvaluationSources, NodeConfig, NodeEntry, ServiceConfig
from fedloom.training.dp.budgets import get_account_path


def format_node_name(client_index: int) -> str:
    """Return the name of the hosted node that trains as `client_index`."""
    return f"node-{client_index}"


def build_hosted_job_spec(experiment: Experiment) -> JobSpec:
    """Return the job spec under which `experiment` is proposed."""
    job, layout = experiment.job, experiment.torch_model.layout
    return JobSpec.from_job(job, experiment.schema, layout, experiment.initial_weights, get_public_name(job.model.name))


def write_service_configs(
    experiment: Experiment,
    job_name: str,
    network: Network,
    store_addresses: Mapping[str, str],
    config_directory: Path,
    data_directory: Path,
) -> list[HostedService]:
    """Write the files of every organisation's aggregator and nodes, and return those services, not yet started.

    Configuration, logs and privacy accounts go under `config_directory`. Copies of the samples go under
    `data_directory`, which the caller deletes when the job ends.
    """
    job, dataset_name = experiment.job, build_hosted_job_spec(experiment).dataset_name
    common_config = ServiceConfig(
        models={get_public_name(job.model.name): job.model.name} if is_function_reference(job.model.name) else {},
        device=job.device,
        threads=1,
        jobs=(job_name,),
        attack=job.attack,
        vocabulary=experiment.schema.vocabulary if job.attack else (),
    )
    # On the CPU, start enough node processes to use every core. A GPU has memory for only one for each organisation.
    is_on_cpu = experiment.torch_model.device.type == "cpu"
    process_count = math.ceil(get_cpu_count() / len(store_addresses)) if is_on_cpu else 1

    def build_node_entry(organisation: str, client_index: int) -> NodeEntry:
        node_name, budget = format_node_name(client_index), job.privacy.budget
        samples = experiment.clients[client_index]
        source = _write_samples(data_directory / organisation / node_name, samples)
        account_path = get_account_path(config_directory, client_index)
        return NodeEntry(
            identity=network.identity(organisation, "node", node_name),
            datasets={dataset_name: source},
            max_alpha=job.pool.alpha,
            min_samples_per_update=1,  # One operator owns all the data, and `simulate` must give the same model.
            budget=NodeBudget(**dict(budget), account=account_path, declared_sample_count=len(samples))
            if budget
            else None,
        )

    services = []
    for organisation, client_indices in experiment.client_indices.items():
        held_out_samples = experiment.test[experiment.held_out[organisation]]
        sample_directory = data_directory / organisation
        evaluation_sources = EvaluationSources(
            held_out=_write_samples(sample_directory / "held-out", held_out_samples),
            target=_write_samples(sample_directory / "target", experiment.test) if job.target_accuracy else None,
            public=True,
        )
        aggregator_config = AggregatorConfig(
            **dict(common_config),
            identity=network.identity(organisation, "aggregator", "aggregator"),
            store_directory=network.get_store_directory(organisation),
            listen=store_addresses[organisation],
            stores={other: address for other, address in store_addresses.items() if other != organisation},
            datasets={dataset_name: evaluation_sources},
            min_deadline=job.federation.deadline,
        )
        config_path = _write_config(config_directory / organisation / "aggregator.toml", aggregator_config)
        services.append(HostedService("fedloom_aggregator", config_path))
        nodes = tuple(build_node_entry(organisation, client_index) for client_index in client_indices)
        for process_index in range(min(process_count, len(nodes))):
            node_config = NodeConfig(
                **dict(common_config), store=store_addresses[organisation], nodes=nodes[process_index::process_count]
            )
            config_path = _write_config(config_directory / organisation / f"nodes-{process_index}.toml", node_config)
            services.append(HostedService("fedloom_node", config_path))
    return services


def _write_samples(stem: Path, samples: Samples) -> DataSource:
    write_atomically(path := stem.with_suffix(".safetensors"), samples.to_bytes())
    return DataSource(path=path)


def _write_config(path: Path, config: ServiceConfig) -> Path:
    write_atomically(path, tomli_w.dumps(config.model_dump(mode="json", exclude_none=True)))
    return path
