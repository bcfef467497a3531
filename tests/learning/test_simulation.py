import multiprocessing
import weakref
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from fedloom import UserError
from fedloom.aggregation import LATEST_RULES_VERSION, PlaintextUpdates, ServerState, compute_round
from fedloom.experiments.setup import set_up_experiment
from fedloom.experiments.simulation.shared_buffers import SharedBuffers
from fedloom.experiments.simulation.update_collector import UpdateCollector
from fedloom.tensors import weights
from fedloom.tensors.update import make_update
from tests.learning.factories import make_tiny_job

MODELS = ["mlp", *(f"tests.learning.zoo:build_{name}" for name in ("float64", "bfloat16", "tied"))]

SAMPLED = dict.fromkeys(range(12), "Org1")


def make_fedavg_experiment(**changes):
    return set_up_experiment(make_tiny_job(defence__name="none", data__clients=12, **changes))


def make_state(experiment, **fields):
    return ServerState(experiment.torch_model.layout, experiment.initial_weights, LATEST_RULES_VERSION, **fields)


def make_random_update(experiment, rng):
    """Return an update whose magnitude varies widely between calls, so that a sum depends on its order."""
    model, scale = experiment.initial_weights, 10.0 ** rng.integers(-14, 3)
    trained = {name: (tensor + scale * rng.random(tensor.shape)).astype(tensor.dtype) for name, tensor in model.items()}
    return make_update(experiment.torch_model.layout, model, trained, int(rng.integers(1, 10**6)))


@pytest.mark.parametrize("weighting", ["equal", "samples"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("refusal_count", [0, 3, 12])
def test_streamed_updates_give_the_plaintext_bits_in_any_order_of_arrival(model, weighting, refusal_count):
    experiment = make_fedavg_experiment(model__name=model, federation__weighting=weighting)
    rng, state = np.random.default_rng(refusal_count), make_state(experiment, round_number=4, mean_sample_count=7)
    updates = {client_index: make_random_update(experiment, rng) for client_index in range(12)}
    refused, collector = rng.permutation(12)[:refusal_count], UpdateCollector(experiment, state, SAMPLED)
    for client_index in rng.permutation(12).tolist():
        collector.add_result(client_index, updates[client_index], "no" if client_index in refused else None)
    permitted = {client_index: update for client_index, update in updates.items() if client_index not in refused}

    actual, report = compute_round(experiment.job, state, collector.build_round_updates())

    expected, expected_report = compute_round(experiment.job, state, PlaintextUpdates(state.layout, permitted))
    assert (weights.to_bytes(actual.model), report) == (weights.to_bytes(expected.model), expected_report)


def test_plain_fedavg_releases_an_update_once_all_lower_indices_have_arrived():
    experiment, rng = make_fedavg_experiment(), np.random.default_rng(0)
    collector = UpdateCollector(experiment, make_state(experiment), SAMPLED)
    update = make_random_update(experiment, rng)
    reference = weakref.ref(update.changes["fc1.weight"].values)
    collector.add_result(1, update, None)
    del update
    assert reference() is not None
    collector.add_result(0, make_random_update(experiment, rng), None)
    assert reference() is None


def test_a_defence_whose_updates_cannot_fit_in_memory_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**8))
    experiment = set_up_experiment(make_tiny_job(defence__name="default"))
    with pytest.raises(UserError, match=r"all 1,000 updates .* Lower federation\.sampled_share"):
        UpdateCollector(experiment, make_state(experiment), dict.fromkeys(range(1000), "Org1"))


def test_a_shared_buffer_returns_copies_and_never_overflows_into_the_next():
    buffers, arrays = SharedBuffers(multiprocessing.get_context(), 2, 100), [np.arange(n) for n in (5, 0, 50, 7, 1)]
    second_handle = buffers.write_result(1, np.ones(12))
    copies = buffers.read_result(buffers.write_result(0, arrays))
    buffers.write_result(0, np.zeros(12))
    assert [array.tolist() for array in copies] == [array.tolist() for array in arrays]
    assert buffers.read_result(second_handle).tolist() == [1] * 12
