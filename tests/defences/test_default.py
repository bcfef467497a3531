"""The default defence on synthetic histories. The cases are far from the thresholds, so its constants can be tuned."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.defences.tensor_groups import MIN_GROUP_SIZE, assign_groups
from tests.core.synthetic_rounds import (
    BUFFERS,
    INITIAL_MODEL,
    LAYOUT,
    MEAN,
    aggregate_plaintext,
    get_slice,
    make_honest_rows,
    make_job,
    make_updates,
    run_round,
)

DEFAULT_JOB = make_job("default")
WARMUP_ROUNDS = 12


def make_ordinary_rows(round_number, count=10):
    """Return honest updates, whose norms vary slightly and decay over the rounds."""
    return (
        make_honest_rows(count, round_number)
        * np.random.default_rng(round_number).uniform(0.95, 1.05, (count, 1))
        * 0.99**round_number
    )


def run_rounds(round_count, modify_rows=lambda rows: None, previous_report=None, count=10):
    """Return the report of each of the next rounds, whose rows `modify_rows` may change in place."""
    reports = [previous_report]
    for _ in range(round_count):
        modify_rows(rows := make_ordinary_rows(reports[-1].round_number + 1 if reports[-1] else 1, count))
        reports.append(run_round(DEFAULT_JOB, rows, reports[-1])[1])
    return reports[1:]


def make_scaling(factor, span=slice(None), clients=3):
    def modify_rows(rows):
        rows[clients, span] *= factor

    return modify_rows


def make_collusion(size):
    def modify_rows(rows):
        rows[6] = rows[3] + (rows[6] - rows[7]) / 16
        rows[[3, 6]] *= size

    return modify_rows


@pytest.fixture(scope="module")
def warmup_report():
    return run_rounds(WARMUP_ROUNDS)[-1]


@pytest.mark.parametrize("count", [3, 5, 10, 100])
def test_honest_clients_are_all_accepted(count):
    assert not any(report.rejected for report in run_rounds(WARMUP_ROUNDS, count=count))


@pytest.mark.parametrize("clients", [[3], [0, 3, 4, 9]])
def test_a_sudden_norm_increase_is_rejected_in_every_round_with_its_ratio_and_limit(warmup_report, clients):
    for report in run_rounds(4, make_scaling(4, clients=clients), warmup_report):
        assert list(report.rejected) == clients
        size, limit = map(float, re.findall(r"\d+\.\d", report.rejected[3]))
        assert "times the round's median" in report.rejected[3] and limit < size == pytest.approx(4, rel=0.15)


def test_a_huge_update_is_rejected_without_any_history():
    assert list(run_rounds(1, make_scaling(30))[0].rejected) == [3]


def test_one_huge_tensor_is_rejected_and_flagged(warmup_report):
    (report,) = run_rounds(1, make_scaling(100, get_slice("third")), warmup_report)
    assert (list(report.rejected), report.flags[3]) == ([3], (2,))
    assert "times the round's median" in report.rejected[3]


def test_poisoned_buffers_are_named_in_the_rejection_reason(warmup_report):
    (report,) = run_rounds(1, make_scaling(100, get_slice(MEAN)), warmup_report)
    assert list(report.rejected) == [3] and "buffers" in report.rejected[3]


def test_colluders_are_rejected_at_a_norm_that_is_accepted_without_collusion(warmup_report):
    accepted_sizes = [
        size
        for size in np.arange(1, 4, 0.05)
        if not run_rounds(1, make_scaling(size, clients=[3, 6]), warmup_report)[0].rejected
    ]
    for report in run_rounds(3, make_collusion(accepted_sizes[-1] - 0.1), warmup_report):
        assert list(report.rejected) == [3, 6]
    (report,) = run_rounds(1, make_collusion(accepted_sizes[-1] - 0.1), warmup_report)
    assert "same way as client 6" in report.rejected[3] and "same way as client 3" in report.rejected[6]


def test_clients_that_were_always_similar_are_accepted():
    assert not any(report.rejected for report in run_rounds(3 * WARMUP_ROUNDS, make_collusion(1.2)))


def test_a_client_that_was_always_larger_is_accepted():
    assert not any(report.rejected for report in run_rounds(3 * WARMUP_ROUNDS, make_scaling(1.8)))


def test_a_rejected_client_is_accepted_again_once_its_updates_are_normal(warmup_report):
    *_, rejected = run_rounds(3, make_scaling(10), warmup_report)
    assert 3 in rejected.rejected and not run_rounds(2, previous_report=rejected)[-1].rejected


def test_missing_a_round_does_not_clear_a_clients_history(warmup_report):
    (rejected,) = run_rounds(1, make_scaling(10), warmup_report)
    others = {
        client_index: update
        for client_index, update in make_updates(make_ordinary_rows(WARMUP_ROUNDS + 2)).items()
        if client_index != 3
    }
    assert (
        aggregate_plaintext(DEFAULT_JOB, LAYOUT, INITIAL_MODEL, others, rejected)[1].defence_state[3]
        == rejected.defence_state[3]
    )


def measure_influence(rows, previous_report, job=DEFAULT_JOB, sample_counts=100):
    """Return client 3's contribution to the model's change, relative to the median. Rows are linearly independent."""
    change, report = run_round(job, rows, previous_report, sample_counts)
    coefficients = np.linalg.lstsq(rows.T, change)[0] * np.linalg.norm(rows, axis=1)
    assert 3 in report.accepted
    return coefficients[3] / np.median(coefficients)


def test_a_rejected_client_is_periodically_readmitted_with_a_clipped_update(warmup_report):
    reports = run_rounds(70, make_scaling(20), warmup_report)
    readmission_rounds = [report.round_number for report in reports if 3 in report.accepted]
    assert 2 <= len(readmission_rounds) <= 14
    rows = make_ordinary_rows(readmission_rounds[0])
    rows[3] *= 20
    assert measure_influence(rows, reports[readmission_rounds[0] - WARMUP_ROUNDS - 2]) < 1.2


def test_an_accepted_large_update_is_clipped():
    sizes = iter(np.linspace(1, 3, 60))
    reports = run_rounds(60, lambda rows: make_scaling(next(sizes))(rows))
    rows = make_ordinary_rows(61)
    rows[3] *= 3
    assert 1 < measure_influence(rows, reports[-1]) < 2.2 < 2.8 < measure_influence(rows, None, make_job())


def test_an_inflated_sample_count_has_a_bounded_effect(warmup_report):
    sample_counts = [100] * 3 + [10**6] + [100] * 6
    plain, defended = (make_job(name, federation__weighting="samples") for name in ("none", "default"))
    assert 1 < measure_influence(make_ordinary_rows(WARMUP_ROUNDS + 1), warmup_report, defended, sample_counts) < 5
    assert measure_influence(make_ordinary_rows(WARMUP_ROUNDS + 1), None, plain, sample_counts) > 5000
    assert (
        run_round(defended, make_ordinary_rows(WARMUP_ROUNDS + 1), warmup_report, sample_counts)[1].mean_sample_count
        <= 130
    )


def test_a_tensor_that_only_one_client_changes_is_clipped_to_almost_zero(warmup_report):
    rows = make_ordinary_rows(WARMUP_ROUNDS + 1)
    rows[:, get_slice("first")], rows[:, BUFFERS] = 0, 0
    rows[3, get_slice("first")], rows[3, BUFFERS] = 100, 100
    assert (
        np.abs(run_round(DEFAULT_JOB, rows, warmup_report)[0]).max()
        < np.abs(make_ordinary_rows(WARMUP_ROUNDS + 1)).max()
    )


@given(st.lists(st.integers(0, 3 * MIN_GROUP_SIZE), min_size=1, max_size=12))
def test_groups_are_contiguous_and_have_the_minimum_size(sizes):
    group_indices = assign_groups(sizes)
    assert group_indices[0] == 0 and set(np.diff(group_indices)) <= {0, 1}
    assert np.bincount(group_indices, sizes).min() >= min(MIN_GROUP_SIZE, sum(sizes))


def test_a_bias_joins_the_weights_before_it():
    assert assign_groups([10 * MIN_GROUP_SIZE, 10, 10 * MIN_GROUP_SIZE, 10, 10, 10]) == [0, 0, 1, 1, 1, 1]
