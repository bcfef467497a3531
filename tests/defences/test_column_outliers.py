"""The default defence against updates of honest norm that change columns which the other updates do not."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import fedloom
from fedloom.tensors.exact_math import compute_column_norms
from fedloom.tensors.update import QuantisedTensor, make_update
from fedloom.tensors.weights import Layout
from tests.core.synthetic_rounds import aggregate_plaintext, make_job

INITIAL_MODEL = {"wide": np.zeros((128, 4, 5, 5)), "thin": np.zeros((2, 100))}
LAYOUT = Layout(parameters=tuple(INITIAL_MODEL), buffers=(), integer_buffers=())
WARMUP_ROUNDS = 15


def run_rounds(round_count, outliers=(), start_round=WARMUP_ROUNDS + 1, tensor="wide", settings=None):
    """Return each round's report. Only `outliers`, from `start_round`, change the first eight columns of `tensor`."""
    reports = [None]
    for round_number in range(1, round_count + 1):
        rng, updates = np.random.default_rng(round_number), {}
        for client_index in range(10):
            model = {name: rng.normal(size=start.shape) for name, start in INITIAL_MODEL.items()}
            model[tensor].reshape(len(INITIAL_MODEL[tensor]), -1)[:, :8] *= (
                client_index in outliers and round_number >= start_round
            )
            updates[client_index] = make_update(
                LAYOUT, INITIAL_MODEL, {k: v / np.linalg.norm(v) for k, v in model.items()}, 100
            )
        reports.append(
            aggregate_plaintext(settings or make_job("default"), LAYOUT, INITIAL_MODEL, updates, reports[-1])[1]
        )
    return reports[1:]


@pytest.mark.parametrize("outliers", [[3], [0, 3, 4, 9]])
def test_a_sudden_column_outlier_is_rejected_at_an_honest_norm_and_the_tensor_is_named(outliers):
    reports = run_rounds(WARMUP_ROUNDS + 4, outliers)
    assert [list(report.rejected) for report in reports] == [[]] * WARMUP_ROUNDS + [outliers] * 4
    assert "weights of wide that the others leave alone" in reports[-1].rejected[3]
    assert (reports[-1].flags[3], reports[-1].flags[5]) == ((0,), ())


def test_a_client_that_always_changed_its_own_columns_is_accepted():
    assert not any(report.rejected for report in run_rounds(2 * WARMUP_ROUNDS, [3], start_round=1))


def test_a_tensor_with_few_values_per_column_is_not_scored():
    assert not run_rounds(WARMUP_ROUNDS + 1, [3], tensor="thin")[-1].rejected


def test_columns_are_not_scored_when_tensors_are_merged():
    assert not run_rounds(WARMUP_ROUNDS + 1, [3], settings=make_job("default", privacy__merge=True))[-1].rejected


@given(st.integers(1, 40), st.integers(1, 9), st.integers(-30, 30), st.sampled_from([1, 300, 32767]))
def test_column_norms_are_exact(rows, columns, exponent, largest):
    matrix = np.random.default_rng(rows).integers(-largest, largest + 1, (rows, columns)).astype(np.int16)
    exact = [sum(value**2 for value in column) ** 0.5 * 2.0**exponent for column in matrix.T.tolist()]
    assert compute_column_norms(QuantisedTensor(matrix.ravel(), exponent), rows).tolist() == exact


def test_an_attacker_that_matches_honest_norms_plants_no_backdoor_in_a_trained_model(tmp_path):
    def simulate_last_round(defence):
        settings = {
            "rounds": 25,
            "data": {"dataset": f"{__name__}:load_padded_digits", "clients": 6},
            "train": {"batch_size": 32, "momentum": 0.9},
            "attack": {"name": "adaptive", "clients": [0, 1], "start_round": 14, "epochs": 2},
        }
        return fedloom.simulate(make_job(defence, **settings), tmp_path / defence, workers=1).rounds[-1]

    undefended, defended = simulate_last_round("none"), simulate_last_round("default")
    assert undefended.backdoor_accuracy > 0.6 and defended.backdoor_accuracy < 0.05
    assert defended.accuracy > undefended.accuracy - 0.02


def load_padded_digits():
    """Return the digits with a blank margin, as MNIST's have."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    padded = torch.nn.functional.pad(images.view(-1, 1, 8, 8).float() / 16, (2, 2, 2, 2))
    return [torch.utils.data.TensorDataset(padded[rows], labels[rows]) for rows in (slice(1500), slice(1500, None))]
