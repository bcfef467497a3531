from dataclasses import replace

import numpy as np
import pytest

import fedloom
from fedloom.aggregation import AggregationReport
from fedloom.job.defence import DEFENCES
from fedloom.tensors import weights
from fedloom.tensors.update import make_update
from fedloom.tensors.weights import Layout
from tests.core.models import BATCH_NORM_MODEL
from tests.core.synthetic_rounds import (
    BUFFERS,
    COUNTER,
    INITIAL_MODEL,
    LAYOUT,
    MEAN,
    PARAMETERS,
    VARIANCE,
    aggregate_plaintext,
    assert_close,
    get_slice,
    make_honest_rows,
    make_job,
    make_updates,
    run_round,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FOR_EACH_DEFENCE = pytest.mark.parametrize("defence", DEFENCES)


def test_fedavg_weights_parameters_and_buffers_equally_or_by_capped_sample_count():
    rows, sample_counts = make_honest_rows(3), [10, 30, 5000]
    assert_close(run_round(make_job(), rows, sample_counts=sample_counts)[0], rows.mean(axis=0))
    change, report = run_round(
        make_job(federation__weighting="samples", federation__max_samples=60), rows, sample_counts=sample_counts
    )
    assert_close(change, np.average(rows, axis=0, weights=[10, 30, 60]))
    assert (report.round_number, report.accepted, report.mean_sample_count) == (1, (0, 1, 2), 33)


def test_similarity_is_the_sum_over_parameters_of_relative_squared_change():
    rows = make_honest_rows(2)
    expected = [
        sum((row[get_slice(n)] ** 2).sum() / (INITIAL_MODEL[n] ** 2).sum() for n in LAYOUT.parameters) for row in rows
    ]
    assert_close(list(run_round(make_job(), rows)[1].similarity.values()), expected)


@FOR_EACH_DEFENCE
def test_names_shapes_and_dtypes_are_preserved_and_the_previous_model_is_not_modified(defence):
    layout = Layout(
        parameters=("w", "scale"), buffers=("mask",), integer_buffers=(COUNTER,), tied_weights=(("alias", "w"),)
    )
    initial_model = {"w": np.ones((2, 3), np.float16), "scale": np.array(1, np.float32), COUNTER: np.array(0)}
    initial_model |= {"alias": initial_model["w"], "mask": np.float32([0, -np.inf]), "frozen": np.arange(3.0)}
    initial_bytes = weights.to_bytes(initial_model)
    trained = [initial_model | {"w": initial_model["w"] + np.eye(2, 3, n), COUNTER: np.array(5)} for n in range(3)]
    updates = {client_index: make_update(layout, initial_model, model, 1) for client_index, model in enumerate(trained)}
    model, _ = aggregate_plaintext(make_job(defence), layout, initial_model, updates, None)
    assert (
        weights.find_mismatch(model, {name: (tensor.shape, tensor.dtype) for name, tensor in initial_model.items()})
        is None
    )
    assert (model[COUNTER], model["mask"].tolist(), model["frozen"].tolist()) == (5, [0, -np.inf], [0, 1, 2])
    assert (model["alias"] == model["w"]).all() and weights.to_bytes(initial_model) == initial_bytes


def test_a_minority_cannot_move_an_integer_buffer():
    counts = [7, 2**62, 8, -(2**62), 9]
    updates = {
        client_index: replace(update, integer_buffers={COUNTER: np.array(counts[client_index])})
        for client_index, update in make_updates(make_honest_rows(5)).items()
    }
    assert aggregate_plaintext(make_job(), LAYOUT, INITIAL_MODEL, updates, None)[0][COUNTER] == 8


@FOR_EACH_DEFENCE
def test_buffers_are_averaged_and_no_variance_becomes_negative(defence):
    rows = make_honest_rows(7)
    rows[:, get_slice(VARIANCE)], rows[:, get_slice(MEAN)] = -1, 0.25
    change, _ = run_round(make_job(defence, defence__noise=5.0), rows)
    assert_close(change[get_slice(MEAN)], 0.25)
    assert_close(change[get_slice(VARIANCE)], -1)
    assert (INITIAL_MODEL[VARIANCE] + change[get_slice(VARIANCE)] >= 0).all()


@pytest.mark.parametrize("defence", [name for name in DEFENCES if name != "none"])
def test_every_defence_bounds_the_effect_of_one_clients_buffers(defence):
    rows = make_honest_rows()
    rows[3, BUFFERS] = 1000
    assert np.abs(run_round(make_job(defence), rows)[0][BUFFERS]).max() < np.abs(make_honest_rows()).max() * 2


@FOR_EACH_DEFENCE
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_round_completes_with_any_small_client_count(defence, count):
    rows, job = make_honest_rows(count), make_job(defence, defence__attackers=4, defence__noise=0.0)
    change, report = run_round(job, rows, run_round(job, make_honest_rows(10, seed=1))[1])
    assert report.accepted and sorted([*report.accepted, *report.rejected]) == list(range(count))
    assert np.linalg.norm(change) <= np.linalg.norm(rows, axis=1).max() + 1e-12
    if count == 1:
        assert_close(change, rows[0])


@FOR_EACH_DEFENCE
@pytest.mark.parametrize("size", [0, 1])
def test_identical_updates_have_a_defined_result(defence, size):
    rows = np.repeat(size * make_honest_rows(1), 6, axis=0)
    change, report = run_round(make_job(defence, defence__noise=0.0), rows)
    are_sybils = defence == "foolsgold" and size
    assert_close(change, 0 if are_sybils else rows[0])
    assert AggregationReport.from_bytes(report.to_bytes()) == report
    if defence in ("default", "fld"):
        assert not report.rejected and not any(report.flags.values())


@FOR_EACH_DEFENCE
def test_a_round_without_updates_keeps_the_model_and_the_defence_state(defence):
    _, previous_report = run_round(make_job(defence), make_honest_rows())
    model, report = aggregate_plaintext(make_job(defence), LAYOUT, INITIAL_MODEL, {}, previous_report)
    assert weights.to_bytes(model) == weights.to_bytes(INITIAL_MODEL)
    assert report == AggregationReport(
        format=2, round_number=2, mean_sample_count=100, defence_state=previous_report.defence_state
    )


def test_the_report_is_keyed_by_client_index_not_position():
    rows = make_honest_rows(5)
    rows[1, PARAMETERS] *= 50
    updates = dict(zip((40, 7, 12, 99, 3), make_updates(rows).values(), strict=True))
    _, report = aggregate_plaintext(make_job("default"), LAYOUT, INITIAL_MODEL, updates, None)
    assert (report.accepted, list(report.rejected)) == ((3, 12, 40, 99), [7])
    assert report.flags[7] == (0, 1, 2, 3)


def test_an_average_beyond_the_dtypes_range_stays_finite():
    layout, initial_model = Layout(parameters=("w",)), {"w": np.float16([6e4, -6e4])}
    update = make_update(layout, {"w": np.zeros(2)}, {"w": np.array([6e4, -6e4])}, 1)
    assert aggregate_plaintext(make_job(), layout, initial_model, {0: update}, None)[0]["w"].tolist() == [65504, -65504]


def test_a_diverged_update_is_refused_before_scoring(tmp_path):
    attack = {"clients": [1], "learning_rate": 1e9, "epochs": 12}
    job = make_job(
        "fld", rounds=1, data__clients=3, data__samples_per_client=32, model__name=BATCH_NORM_MODEL, attack=attack
    )
    (result,) = fedloom.simulate(job, tmp_path, workers=1).rounds
    assert "a lower learning rate may help" in result.rejected["1"]
    assert result.accepted == list(result.flags) == ["0", "2"]
    model = weights.from_bytes((tmp_path / "model.safetensors").read_bytes())
    assert all(np.isfinite(tensor).all() for tensor in model.values())
    assert (model["2.num_batches_tracked"].shape, model["2.num_batches_tracked"]) == ((), 1)
