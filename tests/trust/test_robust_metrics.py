"""False counts from fewer than half of the organisations, and honest counts that differ."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.metrics import measure, measure_trusted
from fedloom.metrics.counts import REGRESSION_SUM_NAMES, SCORE_NAMES, encode_sum
from tests.trust.test_disclosure_control import SEEDS, build_binary_outcomes, build_regression_outcomes

HALF_CORRECT = {"correct": [25, 25], "total": [50, 50]}
ALL_CORRECT = {"correct": [10**9, 10**9], "total": [10**9, 10**9]}
SIZES = st.integers(0, 3) | st.integers(0, 2**62)
PAIRS = st.tuples(SIZES, SIZES).map(sorted)
SUMS = st.builds(encode_sum, SIZES, st.floats(-1e250, 1e250))


@st.composite
def draw_false_counts(draw):
    """Draw consistent counts, since others are ignored. Each part may be absent or have another shape."""
    pairs, histogram_size = draw(st.lists(PAIRS, max_size=3)), draw(st.sampled_from([0, 2, 256, 300]))
    counts = {"correct": [pair[0] for pair in pairs], "total": [pair[1] for pair in pairs]}
    for name in SCORE_NAMES:
        cells = draw(st.dictionaries(st.integers(0, 299), SIZES, max_size=3))
        counts[name] = [cells.get(index, 0) for index in range(histogram_size)]
    optional = {"backdoor": PAIRS, "overall": PAIRS, "sum:loss": SUMS, "sum:invented": SUMS, "sum:auroc": SUMS}
    counts |= draw(st.fixed_dictionaries({}, optional=optional))
    return counts | {f"sum:{name}": draw(SUMS) for name in REGRESSION_SUM_NAMES[: draw(st.sampled_from([0, 1, 4]))]}


def list_figures(evaluation):
    by_class = dict(enumerate(evaluation.accuracy_by_class))
    figures = {
        "accuracy": evaluation.accuracy,
        "backdoor": evaluation.backdoor_accuracy,
        **by_class,
        **evaluation.metrics,
    }
    return {name: value for name, value in figures.items() if value is not None}


def generate_honest_counts(rng, is_regression):
    if is_regression:
        return build_regression_outcomes(*rng.normal(0, [[2], [rng.uniform(0.5, 1)]], (2, 60))).compute_counts(1)
    labels = np.arange(60) % 2
    margins = rng.normal(rng.uniform(0, 2) * (labels - 0.5))
    return build_binary_outcomes(labels, margins, rng.integers(0, 2, 60), loss=rng.random(60)).compute_counts(2)


def test_one_organisation_cannot_move_the_accuracy_from_50_to_100_percent():
    evaluation = measure({"Org1": HALF_CORRECT, "Org2": HALF_CORRECT, "Org3": ALL_CORRECT})
    assert evaluation.accuracy == pytest.approx(0.54)
    assert evaluation.accuracy_by_organisation["Org3"] == 1
    assert {"accuracy", "accuracy_by_class[0]", "sensitivity"} <= set(
        evaluation.adjusted
    ) and not evaluation.unconfirmed


@settings(max_examples=150)
@given(SEEDS, st.booleans(), st.lists(draw_false_counts(), min_size=1, max_size=2), st.integers(1, 2))
def test_a_minority_keeps_every_figure_near_the_honest_range(seed, is_regression, false_counts, honest_surplus):
    rng = np.random.default_rng(seed)
    honest_counts = [generate_honest_counts(rng, is_regression) for _ in range(len(false_counts) + honest_surplus)]
    honest_figures = [list_figures(measure_trusted({"": counts})) for counts in honest_counts]
    evaluation = measure({str(index): counts for index, counts in enumerate(false_counts + honest_counts)})
    figures = list_figures(evaluation)
    assert figures.keys() <= honest_figures[0].keys()
    assert len(honest_figures[0]) - len(figures) == len(evaluation.omitted)
    for name, value in figures.items():
        low, high = (select(each[name] for each in honest_figures) for select in (min, max))
        assert low - max(0.0401, 0.1001 * low) <= value <= high + max(0.0401, 0.1001 * high)


def test_honest_sites_of_different_size_and_class_mix_keep_the_pooled_figures():
    counts = {
        "a": {"correct": [900, 80], "total": [1000, 100]},
        "b": {"correct": [9, 330], "total": [10, 400]},
        "c": {"correct": [27, 0], "total": [30, 0]},
        "d": {"correct": [40, 14], "total": [50, 20]},
    }
    assert measure(counts) == measure_trusted(counts)


def test_a_class_that_one_organisation_claims_is_unconfirmed():
    honest, false = {"correct": [25, 25, 0], "total": [50, 50, 0]}, {"correct": [0, 0, 10**9], "total": [0, 0, 10**9]}
    evaluation = measure({"Org1": honest, "Org2": honest, "Org3": false})
    assert evaluation.accuracy < 0.55 and evaluation.accuracy_by_class[:2] == [0.5, 0.5]
    assert "accuracy_by_class[2]" in evaluation.unconfirmed and "accuracy" not in evaluation.unconfirmed


@pytest.mark.parametrize(("reporter_count", "organisation_count"), [(1, 3), (2, 2), (2, 3), (3, 5), (4, 5)])
def test_a_figure_from_too_few_organisations_is_unconfirmed(reporter_count, organisation_count):
    evaluation = measure({str(index): HALF_CORRECT for index in range(reporter_count)}, organisation_count)
    assert evaluation.accuracy == 0.5 and "accuracy" in evaluation.unconfirmed
