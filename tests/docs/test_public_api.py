"""The Python names that the docs show, imported and called as a user would."""

import inspect
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import fedloom
from fedloom import audit, metrics
from fedloom.defences import Ruling
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import Disagreement, InvalidCommit, LedgerError, Refused, Unavailable
from fedloom.ledger.profile import Profile
from fedloom.ledger.store.blob_store import BlobStore
from fedloom.network import running
from fedloom.report.grid import grid_figure

JOB = {"rounds": 1, "device": "cpu", "data": {"dataset": "digits", "clients": 3}, "model": {"name": "linear"}}


def reject_first_client():
    """Return a user's defence that is written against the attribute names of release 0.1.0."""

    def filter_updates(candidates):
        assert (candidates.round, list(candidates.seats), dict(candidates.memory)) == (1, [0, 1, 2], {})
        assert candidates.model_gram.shape == (3, 3) and candidates.attackers(1) == 1
        assert candidates.squares.shape == (len(candidates.layout.averaged), 3)
        assert len(candidates.samples) == len(candidates.changes(candidates.layout.layers[0])) == len(candidates)
        return Ruling({0: "it is first"}, memory={0: (1.0,)})

    return filter_updates


@pytest.mark.parametrize(
    ("function_name", "expected_parameters"),
    [
        ("simulate", ["job", "out", "on_round"]),
        ("run", ["job", "out", "network", "on_round"]),
        ("predict", ["exported", "samples", "model"]),
    ],
)
def test_documented_parameters_keep_their_names_and_order(function_name, expected_parameters):
    parameters = inspect.signature(getattr(fedloom, function_name)).parameters
    assert [name for name in parameters if name in expected_parameters] == expected_parameters


def test_documented_keywords_of_running_and_sweep_exist():
    inspect.signature(running).bind(folder="net", embedded=False, services=True)
    keywords = ["changes", "address", "workers", "cells_per_gpu", "on_start", "on_round", "on_cell"]
    inspect.signature(fedloom.sweep).bind("job.toml", "out", {}, **dict.fromkeys(keywords))


def test_a_simulation_with_a_custom_defence_can_be_loaded_and_used_to_predict(tmp_path):
    job = fedloom.load_job(JOB, {"defence": {"name": f"{__name__}:reject_first_client"}})
    assert isinstance(job, fedloom.Job)
    records = []
    fedloom.simulate(job, tmp_path / "out", on_round=records.append)

    result = fedloom.Result.load(folder=tmp_path / "out")
    assert result.job["defence"]["name"].endswith(":reject_first_client")
    assert result.rounds[-1].accuracy == records[-1].accuracy
    assert result.rounds[-1].backdoor_accuracy is None
    assert list(result.rounds[-1].rejected.values()) == ["it is first"]

    save_file({"inputs": np.zeros((2, 1, 8, 8), np.uint8)}, tmp_path / "samples.safetensors")
    rows = fedloom.predict(tmp_path / "out/exported.safetensors", tmp_path / "samples.safetensors", model=None)
    assert [type(row) for row in rows] == [dict, dict]


def test_a_sweep_calls_its_callbacks_and_returns_trials_that_can_be_plotted(tmp_path):
    pytest.importorskip("ray")
    pytest.importorskip("tensorboard")
    from fedloom.tensorboard import TensorBoard

    started, finished = [], []
    with TensorBoard(tmp_path / "logs") as tensorboard:
        callbacks = {"on_start": started.extend, "on_round": tensorboard, "on_cell": finished.append}
        (trial,) = fedloom.sweep(JOB, tmp_path / "out", {"seed": [2]}, changes={"rounds": 2}, workers=1, **callbacks)

    assert (trial.settings, len(trial.result.rounds)) == ({"seed": 2}, 2) and not trial.error
    assert len(started) == len(finished) == 1 and list((tmp_path / "logs").rglob("events.*"))
    runs = [({"a": 1, "b": 2, "c": 3}, trial.result)]
    assert "<svg" in grid_figure(runs, "accuracy", colour="a", dash="b", column="c")


def test_a_run_can_be_followed_with_the_client_and_audited(embedded_network, tmp_path):
    with Client(Profile.load(embedded_network.identity("Org1", "admin", "api-admin"))) as client:
        start_block = client.height("training")
        result = fedloom.run(JOB, tmp_path / "out", network=embedded_network.directory)

        events = client.events("training", start_block)
        event = next(event for event in events if result.ledger_job.encode() in event.payload)
        events.close()
        assert event.name == "Propose" and client.block("training", event.block).header.number == event.block
        assert json.loads(client.evaluate("training", "Jobs", '{"bookmark": "", "limit": 10}', timeout=30))

        store = BlobStore(embedded_network.directory / "Org1/store")
        audit.export(Contract(client, result.ledger_job), tmp_path / "bundle", [store])

    verification = audit.verify(tmp_path / "bundle")
    assert verification.failure is None and result.ledger_job in audit.report_page(verification)


def test_a_refused_call_raises_a_ledger_error_with_a_code_and_a_reason(embedded_network):
    arguments = ("training", "Cancel", '{"job": "no-such-job", "reason": "test"}')
    with Client(Profile.load(embedded_network.identity("Org1", "admin", "api-admin"))) as client:
        for call in (lambda: client.submit(*arguments), lambda: client.propose(*arguments).endorse()):
            with pytest.raises(Refused) as raised:
                call()
            assert raised.value.code == "missing" and raised.value.reason

    assert all(issubclass(error, LedgerError) for error in (Refused, Unavailable, InvalidCommit))
    assert issubclass(Disagreement, Unavailable)


def test_measure_computes_accuracy_from_counts():
    assert metrics.measure({"Org1": {"correct": [1, 2], "total": [2, 2]}}).accuracy == 0.75
