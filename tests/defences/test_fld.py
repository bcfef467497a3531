import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyod.models.cof import COF
from pyod.models.knn import KNN

from fedloom import UserError
from fedloom.defences.cof import compute_cof_scores
from fedloom.defences.fld import flag_outliers
from fedloom.defences.pyod_detectors import compute_pyod_scores
from fedloom.tensors.exact_math import compute_distances, compute_gram_matrix
from fedloom.tensors.update import quantise_tensor
from tests.core.synthetic_rounds import (
    LAYOUT,
    PARAMETERS,
    assert_close,
    dequantise_tensor,
    get_slice,
    make_candidates,
    make_honest_rows,
    make_job,
    run_round,
)


def compute_pyod_cof(points):
    return COF(n_neighbors=len(points) - 1).fit(points).decision_scores_


@settings(max_examples=60)
@given(st.integers(3, 14), st.integers(2, 30), st.integers(0, 2**32), st.integers(-12, 6), st.integers(0, 1))
def test_our_cof_scores_equal_pyods(count, size, seed, magnitude, duplicate_index):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(count, size)) * rng.lognormal(size=(count, 1)) * 10.0**magnitude
    points[duplicate_index] = points[0]
    rows = list(map(quantise_tensor, points))
    (actual,) = compute_cof_scores(compute_distances(compute_gram_matrix(rows))[None])
    np.testing.assert_allclose(actual, compute_pyod_cof(np.array(list(map(dequantise_tensor, rows)))), rtol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_fld_follows_the_papers_three_steps(seed):
    rows = make_honest_rows(10, seed)
    rows[0] *= 3
    scores = np.array([compute_pyod_cof(rows[:, get_slice(name)]) for name in LAYOUT.parameters])
    deviations = np.abs(scores - np.median(scores, axis=1, keepdims=True))
    flags = deviations > 3 * np.median(deviations, axis=1, keepdims=True)
    change, report = run_round(make_job("fld"), rows)
    assert report.flags == {client_index: tuple(np.flatnonzero(flags[:, client_index])) for client_index in range(10)}
    assert report.rejected[0] == "4 of 4 layers are outliers"
    assert_close(change, rows[flags.mean(axis=0) < 0.5].mean(axis=0))


def test_a_score_is_flagged_on_either_side_and_only_strictly_beyond_three_mads():
    scores = np.array([[-3.5, -1, -1, 0, 0, 0, 1, 1, 3], [-3, -1, -1, 0, 0, 0, 1, 1, 3.5], [2] * 9])
    assert np.argwhere(flag_outliers(scores, 3)).tolist() == [[0, 0], [1, 8]]


def test_four_similar_colluders_score_low_and_are_rejected():
    rows = make_honest_rows()
    rows[:4] = 1.25 * rows[0] + make_honest_rows(4, seed=1) / 64
    scores = compute_cof_scores(compute_distances(make_candidates(make_job("fld"), rows).layer_grams))
    assert (scores[:, :4].max(axis=1) < scores[:, 4:].min(axis=1)).all()
    assert list(run_round(make_job("fld"), rows)[1].rejected) == [0, 1, 2, 3]


def make_rows_with_outlier_layers(count):
    """Return rows in which client 2 is an outlier in the first `count` layers. All other layers are identical."""
    rows = np.repeat(make_honest_rows(1), 10, axis=0)
    for name in LAYOUT.parameters[:count]:
        rows[:, get_slice(name)] = make_honest_rows()[:, get_slice(name)]
        rows[2, get_slice(name)] *= 16
    return rows


@pytest.mark.parametrize(("layers", "reason"), [(1, None), (2, "2 of 4 layers are outliers")])
def test_an_update_is_rejected_only_if_half_of_its_layers_are_outliers(layers, reason):
    _, report = run_round(make_job("fld"), make_rows_with_outlier_layers(layers))
    assert (report.flags[2], report.rejected.get(2)) == (tuple(range(layers)), reason)


def test_buffers_are_not_scored():
    rows = make_honest_rows()
    _, original_report = run_round(make_job("fld"), rows)
    rows[:3, PARAMETERS.stop :] *= 16
    assert run_round(make_job("fld"), rows)[1] == original_report


def test_the_flattened_model_is_one_layer():
    _, report = run_round(make_job("fld", defence__flatten=True), make_rows_with_outlier_layers(1))
    assert report.rejected[2] == "the flattened model is an outlier"


@pytest.mark.parametrize("detector", ["knn", "lof", "ocsvm", "iforest"])
def test_any_pyod_detector_can_replace_cof(detector):
    settings = make_job("fld", defence__detector=detector)
    assert 2 in run_round(settings, make_rows_with_outlier_layers(2))[1].rejected
    for rows in (
        make_honest_rows(1),
        make_honest_rows(2),
        np.repeat(make_honest_rows(1), 7, axis=0),
        0 * make_honest_rows(),
    ):
        assert not run_round(settings, rows)[1].rejected


def test_a_detector_sees_the_updates_true_distances():
    rows = make_honest_rows()
    expected = KNN(n_neighbors=9).fit(rows[:, get_slice("first")]).decision_scores_
    actual = compute_pyod_scores("knn", make_candidates(make_job("fld"), rows).layer_grams)[0]
    assert_close(actual / actual.max(), expected / expected.max(), 1e-9)


def test_an_unknown_detector_is_reported_with_valid_examples():
    with pytest.raises(UserError, match=r"cannot load PyOD's lofty .* such as lof"):
        run_round(make_job("fld", defence__detector="lofty"), make_honest_rows())
