import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from fedloom.metrics import measure, measure_trusted
from fedloom.metrics.counts import REGRESSION_SUM_NAMES
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.metrics.rejection_tracker import RejectionTracker

seeded = settings(derandomize=True, deadline=None, max_examples=25)
ROWS_BY_ORGANISATION = {"a": slice(50), "b": slice(50, 120), "c": slice(120, None)}


@seeded
@given(st.integers(0, 2**32), st.sampled_from([0.1, 1, 10]))
def test_two_class_metrics_from_counts_are_those_of_the_pooled_samples(seed, spread):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2, 400)
    margins, ones = rng.normal(labels - 0.5) * spread, np.ones(400, int)
    outcomes = SampleOutcomes(labels, (margins > 0) == labels, ones, -ones, margins, {})
    assert measure_trusted(
        {name: outcomes.compute_counts(2, rows) for name, rows in ROWS_BY_ORGANISATION.items()}
    ).metrics == {
        "auroc": pytest.approx(metrics.roc_auc_score(labels, margins), abs=0.003),
        "sensitivity": pytest.approx(metrics.recall_score(labels, margins > 0)),
        "specificity": pytest.approx(metrics.recall_score(labels, margins > 0, pos_label=0)),
    }


@seeded
@given(st.integers(0, 2**32), st.sampled_from([1e-9, 1, 1e12]))
def test_regression_metrics_from_counts_hold_at_any_scale(seed, scale):
    targets, errors = np.random.default_rng(seed).normal([[-3], [0]], [[2], [1]], (2, 200)) * scale
    values = dict(zip(REGRESSION_SUM_NAMES, (abs(errors), errors**2, targets, targets**2), strict=True))
    zeros = np.zeros(200, int)
    outcomes = SampleOutcomes(zeros, zeros, zeros, zeros - 1, zeros, values)
    evaluation = measure_trusted(
        {name: outcomes.compute_counts(1, rows) for name, rows in ROWS_BY_ORGANISATION.items()}
    )
    reference_functions = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    assert evaluation.accuracy is None
    assert evaluation.metrics == pytest.approx(
        {
            name: reference_function(targets, targets + errors)
            for name, reference_function in reference_functions.items()
        },
        rel=1e-9,
        abs=0,
    )


def test_an_organisation_with_one_class_has_no_auroc():
    counts = {"correct": [0, 3], "total": [0, 4], "negative_scores": [0, 0], "positive_scores": [1, 3]}
    assert measure({"a": counts}).metrics == {"sensitivity": 0.75}


COUNT_NAMES = (
    "correct",
    "total",
    "backdoor",
    "negative_scores",
    "positive_scores",
    *(f"sum:{name}" for name in REGRESSION_SUM_NAMES),
)
COUNT_VALUES = st.integers(-1, 5) | st.integers(-(2**63), 2**63 - 1)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(st.sampled_from(COUNT_NAMES), st.lists(COUNT_VALUES, max_size=3)))
def test_every_ratio_is_between_0_and_1_for_any_posted_counts(posted_counts):
    evaluation = measure({"honest": {"correct": [1, 2], "total": [2, 2]}, "other": posted_counts})
    assert evaluation.accuracy_by_organisation["honest"] == 0.75
    ratios = (
        evaluation.accuracy,
        evaluation.backdoor_accuracy,
        evaluation.metrics.get("auroc"),
        *evaluation.accuracy_by_class,
    )
    assert all(ratio is None or 0 <= ratio <= 1 for ratio in ratios)


def test_five_consecutive_rejections_flag_a_client_once():
    tracker, outcomes = RejectionTracker(), "rrrrarr-rrrra"
    newly_flagged = [
        tracker.record_round(
            round_number, ["7"] * (outcome == "a"), {"7": f"reason {round_number}"} if outcome == "r" else {}
        )
        for round_number, outcome in enumerate(outcomes, 1)
    ]
    assert {round_number: clients for round_number, clients in enumerate(newly_flagged, 1) if clients} == {11: ["7"]}
    assert tracker.flagged == {"7": "rejected 6 times in a row, in rounds 6 to 12: reason 12"}


def test_the_modules_that_the_gateway_uses_do_not_import_torch():
    modules = (
        "fedloom.metrics.round_summary, fedloom.metrics.rejection_tracker, fedloom.training.model_export, "
        "fedloom.protocol.job_spec, fedloom.service.config"
    )
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
