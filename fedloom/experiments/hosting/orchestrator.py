"""Running a hosted job: start the services, propose and approve the job, record its rounds, and export its audit."""

import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from fedloom.audit import export
from fedloom.common.errors import JobError, UserError
from fedloom.experiments.divergence import CentralisedBaseline
from fedloom.experiments.hosting.ledger_waiter import LedgerWaiter
from fedloom.experiments.hosting.result_reader import ResultReader, describe_pool
from fedloom.experiments.hosting.service_configs import build_hosted_job_spec, format_node_name, write_service_configs
from fedloom.experiments.hosting.services import ServiceGroup
from fedloom.experiments.output import JobOutput, open_output
from fedloom.experiments.privacy_accounts import prepare_accounts, record_privacy_spending
from fedloom.experiments.progress import ProgressListener, RoundCallback
from fedloom.experiments.setup import Experiment, set_up_experiment
from fedloom.job import Job
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.profile import Profile
from fedloom.ledger.records import JobRecord
from fedloom.ledger.store.blob_store import MODELS, BlobStore
from fedloom.ledger.store.client import StoreClient
from fedloom.metrics.results import PoolResult, Result
from fedloom.network import Network, ports, running
from fedloom.protocol.job_limits import check_job_limits
from fedloom.protocol.job_spec import MAX_NODES, JobSpec
from fedloom.protocol.seeded_start import declare_start
from fedloom.tensors import weights
from fedloom.training import devices


def host_job(
    job: Job,
    output_directory: Path,
    network: Network | None,
    services: ServiceGroup,
    progress: ProgressListener,
    on_round: RoundCallback | None,
) -> Result:
    """Run or resume `job` on `network`, or on an embedded ledger in `output_directory` if that is None.

    Raise JobError if the job is cancelled or abandoned.
    """
    if job.data.clients > MAX_NODES:
        raise UserError(f"A job on a ledger has at most {MAX_NODES:,} clients. Lower data.clients, or simulate it.")
    with devices.limit_threads(1), ExitStack() as stack:
        experiment = set_up_experiment(job)
        job_spec = build_hosted_job_spec(experiment)
        output = stack.enter_context(open_output(output_directory, experiment, network.kind if network else "embedded"))
        if output.result.ending:
            return output.result
        job_spec = job_spec.with_rules_version(output.result.rules_version)
        check_job_limits(job_spec)
        prepare_accounts(experiment, output, output_directory / "organisations")
        network = network or stack.enter_context(running(output_directory / "network", embedded=True))
        termination_reason = _run_job(experiment, job_spec, network, services, output, progress, on_round)
        record_privacy_spending(experiment, output.result, output_directory / "organisations")
        result = output.finish_job(termination_reason)
    if termination_reason not in ("rounds", "target"):
        raise JobError(
            f"The job was {termination_reason} after {len(result.rounds)} rounds. "
            f"Their results are in {output_directory}."
        )
    return result


def propose_and_approve(
    experiment: Experiment,
    job_spec: JobSpec,
    admins: Mapping[str, Contract],
    stores: Mapping[str, StoreClient],
    waiter: LedgerWaiter,
) -> None:
    """Propose the job as the first of `admins`; then, as each of them, upload the initial model and approve.

    The admins' clients must share a `Watermark`, so that each sees the proposal. Every step is idempotent, which is
    how a job is resumed.
    """
    proposer, initial_model = next(iter(admins.values())), weights.to_bytes(experiment.initial_weights)
    node_counts = {organisation: len(indices) for organisation, indices in experiment.client_indices.items()}
    model_digest = weights.compute_digest(initial_model)
    job_spec = declare_start(job_spec, experiment.job.model.name, experiment.initial_weights)
    proposal = job_spec.to_proposal(proposer.job_name, experiment.job.purpose, model_digest, node_counts)
    waiter.wait_until(partial(proposer.propose_job, proposal))
    waiter.wait_until(lambda: all(store.is_reachable() for store in stores.values()) or None)
    for organisation, admin in admins.items():
        node_names = [format_node_name(client_index) for client_index in experiment.client_indices[organisation]]
        waiter.wait_until(partial(stores[organisation].put_blob, admin.job_name, MODELS, initial_model))
        waiter.wait_until(partial(admin.approve_job, node_names))


def _run_job(
    experiment: Experiment,
    job_spec: JobSpec,
    network: Network,
    services: ServiceGroup,
    output: JobOutput,
    progress: ProgressListener,
    on_round: RoundCallback | None,
) -> str:
    """Run the job from its proposal to the export of its audit bundle, and return its termination reason."""
    job, job_name = experiment.job, _assign_job_name(output, network)
    with ExitStack() as stack:
        store_ports = zip(network.organisations, stack.enter_context(ports.reserve_block()), strict=False)
        store_addresses = {organisation: f"{ports.HOST}:{port}" for organisation, port in store_ports}
        stack.callback(services.stop_services)
        config_directory = output.directory / "organisations"
        services.start_services(
            write_service_configs(
                experiment, job_name, network, store_addresses, config_directory, output.work_directory
            )
        )
        admins, stores = _connect_admins(network, job_name, store_addresses, stack)
        contract = admins[network.organisations[0]]
        waiter = LedgerWaiter(contract, services.raise_if_failed, progress)
        stack.enter_context(waiter.subscribe_to_events())

        propose_and_approve(experiment, job_spec, admins, stores, waiter)
        has_started_training = waiter.wait_until(lambda: _poll_past_round_zero(contract)).round_number > 0
        if job.pool.alpha and has_started_training:
            output.result.pool = waiter.wait_until(lambda: _read_sealed_pool(contract, job.data.clients))
        progress.on_start(output.result)

        reader = ResultReader(experiment, contract, stores, job_spec.max_file_bytes, waiter)
        baseline = CentralisedBaseline(experiment, output.work_directory) if job.measure.divergence else None
        for round_number in range(len(output.result.rounds) + 1, job.rounds + 1 if has_started_training else 0):
            if not (round_output := reader.read_round(round_number, baseline)):
                break
            round_result, model_content, report = round_output
            output.add_round(round_result, model_content, report)
            progress.on_round(round_result)
            if on_round:
                on_round(round_result)
        termination_reason = waiter.wait_until(lambda: contract.get_status().job.termination_reason or None)
        if job.pool.alpha:
            waiter.wait_until(lambda: not contract.get_pool().unpurged or None)
        services.stop_services()  # Otherwise an aggregator could discard a file during the export.
        blob_stores = [BlobStore(network.get_store_directory(organisation)) for organisation in store_addresses]
        for blob_store in blob_stores:  # An aggregator may have been down when the job ended.
            blob_store.purge_pool(job_name)
        export(contract, output.directory / "audit", blob_stores)
    return termination_reason


def _connect_admins(
    network: Network, job_name: str, store_addresses: Mapping[str, str], stack: ExitStack
) -> tuple[dict[str, Contract], dict[str, StoreClient]]:
    """Return each organisation's contract and store client under its admin's identity. `stack` closes them."""
    admins, stores, watermark = {}, {}, Watermark()
    for organisation, address in store_addresses.items():
        profile = Profile.load(network.identity(organisation, "admin", "admin"))
        admins[organisation] = Contract(stack.enter_context(Client(profile, watermark)), job_name)
        stores[organisation] = stack.enter_context(closing(StoreClient(profile, organisation, address)))
    return admins, stores


def _assign_job_name(output: JobOutput, network: Network) -> str:
    """Return the job's name on the ledger, which contains the network's id.

    A new name is saved before its first use, so that a second attempt resumes the same job.
    """
    prefix = f"run-{network.id[:12]}-"
    if not (output.result.ledger_job or "").startswith(prefix):
        if output.result.rounds:
            raise UserError(
                f"{output.directory} contains a job from another network. Name that network, or choose another --out."
            )
        output.result.ledger_job = prefix + secrets.token_hex(6)
        output.save_checkpoint()
    return str(output.result.ledger_job)


def _poll_past_round_zero(contract: Contract) -> JobRecord | None:
    """Return the job's record if round 0 is final or the job has ended, and None otherwise."""
    record = contract.get_job()
    return record if record.round_number or record.termination_reason else None


def _read_sealed_pool(contract: Contract, client_count: int) -> PoolResult | None:
    pool = contract.get_pool()
    return describe_pool(pool, contract.get_final_round(0).result.pool_digest, client_count) if pool.sealed else None
