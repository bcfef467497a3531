"""Our defences against ByzFL's.

ByzFL's Krum counts n − f − 1 neighbours and the paper n − f − 2, so ByzFL is given f + 1 attackers.
"""

import byzfl
import numpy as np
import pytest

from fedloom.defences import krum
from tests.core.synthetic_rounds import PARAMETERS, assert_close, make_candidates, make_honest_rows, make_job, run_round


@pytest.fixture(params=[(5, 1), (8, 0), (10, 2), (10, 3), (21, 7)], ids=str)
def case(request):
    """Rows of very different norms, and the number of attackers to assume."""
    client_count, attacker_count = request.param
    sizes = np.random.default_rng(client_count + attacker_count).integers(1, 9, (client_count, 1))
    return make_honest_rows(client_count, attacker_count) * sizes, attacker_count


def compute_change(defence, rows, attacker_count):
    return run_round(make_job(defence, defence__attackers=attacker_count), rows)[0][PARAMETERS]


def test_median(case):
    assert_close(compute_change("median", *case), byzfl.Median()(case[0][:, PARAMETERS]))


def test_trimmed_mean(case):
    rows, attacker_count = case
    assert_close(compute_change("trimmed-mean", *case), byzfl.TrMean(attacker_count)(rows[:, PARAMETERS]))


def test_krum(case):
    rows, attacker_count = case
    assert_close(compute_change("krum", *case), byzfl.Krum(attacker_count + 1)(rows[:, PARAMETERS]))


def test_multi_krum(case):
    """With f + 1 attackers ByzFL also accepts one update fewer: the last one that we accept."""
    rows, attacker_count = case
    accepted_count = len(rows) - attacker_count
    last_accepted = krum.rank_clients(make_candidates(make_job(), rows).model_gram, attacker_count)[accepted_count - 1]
    expected = byzfl.MultiKrum(attacker_count + 1)(rows[:, PARAMETERS])
    assert_close(
        compute_change("multi-krum", *case),
        ((accepted_count - 1) * expected + rows[last_accepted, PARAMETERS]) / accepted_count,
    )


def test_geometric_median(case):
    expected = byzfl.GeometricMedian(nu=1e-6, T=300)(case[0][:, PARAMETERS])
    assert np.linalg.norm(compute_change("rfa", *case) - expected) < 1e-3 * np.linalg.norm(expected)
