"""Every call that the release tests make to Fedloom's internal interfaces, with plain values in and out."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fedloom import load_job
from fedloom.aggregation import AggregationReport, PlaintextUpdates, ServerState, compute_round
from fedloom.aggregation.secure.grouping import align_exponents
from fedloom.data.pool.contributions import Contribution, check_contribution_size
from fedloom.data.samples import SampleSchema
from fedloom.metrics.results import Result
from fedloom.network import ports
from fedloom.report import write_report
from fedloom.tensors import update, weights
from fedloom.training.dp.account_file import read_account
from fedloom_gateway.tokens import TokenStore
from tests.release.scenarios import JOB_NAME, LAYOUT, Tensors, get_sample_count

_LAYOUT = weights.Layout.model_validate(LAYOUT)


def encode_update(
    settings: Mapping[str, Any], previous: Tensors, trained: Tensors, round_number: int, client_index: int
) -> bytes:
    """Return the file that a node submits for the model `trained`."""
    quantised = update.make_update(_LAYOUT, previous, trained, get_sample_count(client_index))
    aligned = align_exponents(_LAYOUT, quantised, load_job(settings).privacy)
    return update.encode_update(_LAYOUT, aligned, update.make_label(JOB_NAME, round_number, client_index))


def compute_round_files(
    settings: Mapping[str, Any], model: Tensors, report: bytes | None, round_number: int, files: Mapping[int, bytes]
) -> tuple[bytes, bytes]:
    """Return the model file and the aggregation report that follow `model` and `report`, under rules version 1."""
    updates = {
        index: update.decode_update(
            _LAYOUT, model, content, update.make_label(JOB_NAME, round_number, index), get_sample_count(index)
        )
        for index, content in files.items()
    }
    previous_report = AggregationReport.from_bytes(report) if report else None
    state = ServerState.from_report(_LAYOUT, model, previous_report, rules_version=1)
    state, next_report = compute_round(load_job(settings), state, PlaintextUpdates(_LAYOUT, updates))
    return weights.to_bytes(state.model), next_report.to_bytes()


def find_update_rejection_reason(previous: Tensors, content: bytes, sample_count: int) -> str | None:
    """Return the reason that a ballot gives for refusing `content` from client 0 in round 1."""
    try:
        decoded = update.decode_update(_LAYOUT, previous, content, update.make_label(JOB_NAME, 1, 0), sample_count)
    except weights.MalformedError as error:
        return str(error)
    return update.find_update_error(_LAYOUT, previous, decoded)


def find_contribution_rejection_reason(content: bytes) -> str | None:
    """Return the reason that a ballot gives for refusing `content` for a labelled pool of at most 3 samples each."""
    job = load_job({"pool": {"alpha": 0.5, "labels": True}, "federation": {"max_samples": 3}})
    try:
        contribution = Contribution.from_bytes(
            content, SampleSchema(shape=(2,), dtype="float32", class_count=3), job.pool
        )
    except weights.MalformedError as error:
        return str(error)
    return check_contribution_size(contribution, job)


def rewrite_report(output_directory: Path) -> None:
    """Write `report.html` from the `result.json` in `output_directory`."""
    write_report(Result.load(output_directory), output_directory / "report.html")


def count_account_steps(path: Path) -> dict[tuple[float, float], int]:
    """Return the steps in a privacy account, by noise multiplier and sampling rate."""
    return dict(read_account(path).count_steps())


def find_token(gateway_directory: Path, secret: str) -> list[str] | None:
    """Return the person, role and state of the token with this secret, or None."""
    token = TokenStore(gateway_directory).find_token(secret)
    return [token.person, token.role, token.state] if token else None


def reserve_ports() -> AbstractContextManager[range]:
    """Reserve enough free loopback ports for a local network."""
    return ports.reserve_block()
