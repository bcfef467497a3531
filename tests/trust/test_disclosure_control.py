"""The counts that an organisation releases, for outcomes that a crafted model can produce."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.metrics import measure, measure_trusted
from fedloom.metrics.counts import REGRESSION_SUM_NAMES, SCORE_NAMES, SUM_PREFIX, is_consistent
from fedloom.metrics.disclosure import compute_releasable_counts
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.metrics.score_histograms import bin_margins

SEEDS = st.integers(0, 2**32)
ANY_FLOATS = st.floats(width=32) | st.floats()


def build_binary_outcomes(labels, margins, attack_success=None, **values):
    ones = np.ones(len(labels), int)
    attack_success = -ones if attack_success is None else attack_success
    return SampleOutcomes(labels, (margins > 0) == labels, ones, attack_success, margins, values)


def build_regression_outcomes(targets, errors):
    values = dict(zip(REGRESSION_SUM_NAMES, (abs(errors), errors**2, targets, targets**2), strict=True))
    zeros = np.zeros(len(targets), int)
    return SampleOutcomes(zeros, zeros, zeros, zeros - 1, zeros, values)


def release_mean(values):
    labels = np.zeros(len(values), int)
    counts = compute_releasable_counts(build_binary_outcomes(labels, labels * 1.0, loss=values), 2)
    return measure_trusted({"": counts}).metrics.get("loss")


@given(SEEDS, st.integers(1, 150), st.floats(0, 1), st.lists(ANY_FLOATS, min_size=1, max_size=30))
def test_every_cell_and_every_difference_of_cells_is_a_multiple_of_ten(seed, sample_count, prevalence, palette):
    rng = np.random.default_rng(seed)
    labels = (rng.random(sample_count) < prevalence).astype(int)
    margins, values = rng.choice(palette, (2, sample_count), p=rng.dirichlet([0.3] * len(palette)))
    outcomes = build_binary_outcomes(labels, margins, rng.integers(-1, 2, sample_count), loss=values)
    counts = compute_releasable_counts(outcomes, 2)

    assert is_consistent(counts) and bool(counts) == (sample_count >= 10)
    cells = [count for name, entry in counts.items() for count in (entry[:1] if name.startswith(SUM_PREFIX) else entry)]
    assert all(count % 10 == 0 for count in cells)
    if counts:
        assert counts["total"] == [sum(counts[name]) for name in SCORE_NAMES]
        assert all(
            released <= actual
            for released, actual in zip(counts["total"], np.bincount(labels, minlength=2), strict=True)
        )


@given(SEEDS, st.integers(20, 200), st.sampled_from([-3.0, 0.0, 0.7]), st.lists(ANY_FLOATS, min_size=1, max_size=9))
def test_singling_out_fewer_than_ten_samples_changes_no_figure_of_their_class(seed, class_size, baseline, outliers):
    labels = np.arange(2 * class_size) % 2
    constant = np.full(len(labels), baseline)
    crafted = constant.copy()
    crafted[2 * np.random.default_rng(seed).choice(class_size, len(outliers), replace=False)] = outliers
    expected, actual = (
        compute_releasable_counts(build_binary_outcomes(labels, column, (column > 0) * 1, loss=column), 2)
        for column in (constant, crafted)
    )
    hidden_names = set(expected) - {"overall"}
    assert {name: actual[name] for name in hidden_names} == {name: expected[name] for name in hidden_names}
    assert abs(actual["overall"][0] - expected["overall"][0]) <= 10


@given(SEEDS, st.lists(st.integers(10, 45), min_size=2, max_size=5), st.lists(ANY_FLOATS, min_size=1, max_size=9))
def test_a_histogram_shows_no_score_that_fewer_than_ten_samples_have(seed, cluster_sizes, outliers):
    cluster_margins = np.random.default_rng(seed).normal(0, 5, len(cluster_sizes))
    margins = np.r_[np.repeat(cluster_margins, cluster_sizes), outliers]
    counts = compute_releasable_counts(build_binary_outcomes(np.zeros(len(margins), int), margins), 2)
    assert set(np.flatnonzero(counts[SCORE_NAMES[0]])) <= set(bin_margins(cluster_margins))


@given(st.integers(20, 200), st.integers(1, 9), st.booleans())
def test_fewer_than_ten_exceptions_look_like_none(sample_count, exception_count, is_usually_correct):
    zeros = np.zeros(sample_count, int)
    uniform, crafted = (
        compute_releasable_counts(
            SampleOutcomes(
                zeros, (np.arange(sample_count) < count) ^ is_usually_correct, zeros + 1, zeros - 1, zeros, {}
            ),
            3,
        )
        for count in (0, exception_count)
    )
    assert crafted == uniform


@given(SEEDS, st.integers(30, 300))
def test_a_mean_carries_no_low_bits_and_no_dominant_sample(seed, sample_count):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 2, sample_count) + 2.0 ** -(8 + np.arange(sample_count) % 40) * rng.random(sample_count)
    values[:12], values[12:24], values[-1] = 0, 1.5, 1e30 * rng.random()
    mean = release_mean(values)
    assert 0 <= mean <= 1.5 and mean * (sample_count // 10) / 2 == pytest.approx(round(mean * (sample_count // 10) / 2))


def test_one_long_text_counts_as_one_sample():
    zeros, lengths = np.zeros(100, int), np.full(100, 50)
    uniform, crafted = (
        compute_releasable_counts(
            SampleOutcomes(zeros, lengths * (np.arange(100) < count), lengths, zeros - 1, zeros, {}), 1
        )
        for count in (0, 9)
    )
    assert crafted == uniform and uniform["overall"] == [0, 100]


@pytest.mark.parametrize(("sample_count", "tolerance"), [(100, 0.08), (1000, 0.01)])
@pytest.mark.parametrize("spread", [0.1, 2])
def test_released_classification_figures_are_close_to_the_exact_ones(sample_count, tolerance, spread):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 2, (3, sample_count))
    outcomes = {
        str(index): build_binary_outcomes(row, rng.normal(1.6 * row - 0.8) * spread) for index, row in enumerate(labels)
    }
    exact = measure_trusted({name: each.compute_counts(2) for name, each in outcomes.items()})
    released = measure({name: compute_releasable_counts(each, 2) for name, each in outcomes.items()})
    assert released.metrics == pytest.approx(exact.metrics, abs=tolerance)
    assert released.accuracy == pytest.approx(exact.accuracy, abs=tolerance / 2)
    assert released.metrics["auroc"] == pytest.approx(exact.metrics["auroc"], abs=tolerance / 4)


@pytest.mark.parametrize("class_size", [25, 35, 100])
@pytest.mark.parametrize("separation", [0.8, 1.8])
def test_released_auroc_of_normal_scores_is_nearly_unbiased(class_size, separation):
    rng, labels, errors = np.random.default_rng(1), np.arange(2 * class_size) % 2, []
    for _ in range(20):
        outcomes = {
            name: build_binary_outcomes(labels, separation * rng.normal(separation * (labels - 0.5))) for name in "abc"
        }
        exact = measure_trusted({name: each.compute_counts(2) for name, each in outcomes.items()})
        released = measure({name: compute_releasable_counts(each, 2) for name, each in outcomes.items()})
        errors.append(released.metrics["auroc"] - exact.metrics["auroc"])
    assert abs(np.mean(errors)) < 0.025


def test_a_site_with_a_suppressed_class_inflates_neither_auroc_nor_specificity():
    rng = np.random.default_rng(1)
    balanced, skewed = np.arange(80) % 2, (np.arange(80) >= 15) * 1
    outcomes = [build_binary_outcomes(balanced, rng.normal(balanced - 0.5)) for _ in range(2)]
    outcomes.append(build_binary_outcomes(skewed, rng.normal(skewed + 5.0)))
    counts = {str(index): compute_releasable_counts(each, 2) for index, each in enumerate(outcomes)}
    evaluation = measure(counts)
    assert evaluation.metrics["auroc"] == measure({name: counts[name] for name in "01"}).metrics["auroc"]
    assert "specificity" in evaluation.omitted and evaluation.metrics.keys() == {"auroc", "sensitivity"}
    assert "specificity" in evaluation.metrics_by_organisation["0"]


@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_released_regression_figures_are_close_at_any_scale_and_offset(scale):
    rng = np.random.default_rng(1)
    outcomes = {
        name: build_regression_outcomes(*rng.normal([[1e5], [0]], [[10], [4]], (2, 500)) * scale) for name in "abc"
    }
    exact = measure_trusted({name: each.compute_counts(1) for name, each in outcomes.items()})
    released = measure({name: compute_releasable_counts(each, 1) for name, each in outcomes.items()})
    assert released.metrics == pytest.approx(exact.metrics, rel=0.04, abs=0)
