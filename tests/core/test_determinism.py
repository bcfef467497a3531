import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.job.defence import list_exact_defences
from fedloom.tensors.exact_math import compute_distances, compute_gram_matrix, compute_median, sum_in_order
from fedloom.tensors.update import MAX_EXPONENT, MIN_EXPONENT, QuantisedTensor
from tests.core import round_digests

VALUE = st.sampled_from([-(2**15), 2**15 - 1]) | st.integers(-(2**15), 2**15 - 1)
ROW = st.tuples(st.lists(VALUE, min_size=9, max_size=9), st.integers(MIN_EXPONENT, MAX_EXPONENT))


@given(st.lists(ROW, min_size=1, max_size=5))
def test_gram_matrices_equal_integer_arithmetic(rows):
    actual = compute_gram_matrix([QuantisedTensor(np.array(values, np.int16), exponent) for values, exponent in rows])
    assert actual.tolist() == [[sum(map(int.__mul__, a, b)) * 2.0 ** (e + f) for b, f in rows] for a, e in rows]


def test_a_sum_beyond_float_precision_is_rounded_only_once():
    size, max_value = 2**24 + 12_345, 2**15 - 1
    rows = [QuantisedTensor(np.full(size, value, np.int16), 0) for value in (max_value, -max_value - 1)]
    assert size * max_value * max_value > 2**53
    assert compute_gram_matrix(rows).tolist() == [
        [float(size * a * b) for b in (max_value, -max_value - 1)] for a in (max_value, -max_value - 1)
    ]


def test_distances_medians_and_sums_agree_with_numpy():
    points = np.random.default_rng(0).integers(-99, 99, (6, 40), np.int16)
    distances = np.linalg.norm(points[:, None] - points.astype(float), axis=2)
    np.testing.assert_allclose(
        compute_distances(compute_gram_matrix([QuantisedTensor(point, 0) for point in points])), distances, rtol=1e-15
    )
    for count in (1, 2, 5, 6):
        assert (
            compute_median(distances[:, :count]).tolist()
            == np.median(distances[:, :count], axis=1, keepdims=True).tolist()
        )
    assert sum_in_order(np.array([1e16, *[1.0] * 100, -1e16]), axis=0) == 0


@pytest.fixture(scope="module")
def digests():
    return {defence: round_digests.compute_rounds_digest(defence) for defence in list_exact_defences()}


def compute_digests_in_subprocess(root, **environment):
    command = [sys.executable, "-m", "tests.core.round_digests"]
    return json.loads(subprocess.check_output(command, cwd=root, env=os.environ | environment))


@pytest.mark.parametrize("defence", list_exact_defences())
def test_the_order_of_arrival_changes_no_bit(defence, digests):
    assert (
        round_digests.compute_rounds_digest(
            defence, np.random.default_rng(0).permutation(round_digests.CLIENT_COUNT).tolist()
        )
        == digests[defence]
    )
    assert list(digests.values()).count(digests[defence]) == 1


@pytest.mark.parametrize("thread_count", ["1", "4"])
def test_the_number_of_threads_changes_no_bit(thread_count, digests, pytestconfig):
    _, actual = compute_digests_in_subprocess(
        pytestconfig.rootpath, OPENBLAS_NUM_THREADS=thread_count, VECLIB_MAXIMUM_THREADS=thread_count
    )
    assert actual == digests


@pytest.mark.skipif(
    not round_digests.list_instruction_sets(), reason="numpy uses no optional instruction set on this processor"
)
def test_an_older_instruction_set_changes_no_bit(digests, pytestconfig):
    kernels = {"OPENBLAS_CORETYPE": "Nehalem"} if platform.machine() == "x86_64" else {}
    actual = compute_digests_in_subprocess(
        pytestconfig.rootpath, NPY_DISABLE_CPU_FEATURES=" ".join(round_digests.list_instruction_sets()), **kernels
    )
    assert actual == [[], digests]
