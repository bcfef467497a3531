"""The defences that ByzFL lacks, against their papers' definitions."""

import numpy as np
import pytest

from tests.core.synthetic_rounds import (
    BUFFERS,
    PARAMETERS,
    assert_close,
    get_slice,
    make_honest_rows,
    make_job,
    run_round,
)


def clip_to_median_norm(rows):
    """Return each client's parameter changes, clipped to the median norm."""
    norms = np.linalg.norm(rows[:, PARAMETERS], axis=1, keepdims=True)
    return rows[:, PARAMETERS] * np.minimum(1, np.median(norms) / norms)


@pytest.mark.parametrize(("count", "attackers"), [(7, 1), (11, 2)])
def test_bulyan_selects_by_krum_and_averages_the_values_nearest_their_median(count, attackers):
    rows = make_honest_rows(count)
    rows[:attackers] += 0.5
    remaining, selected = list(range(count)), []

    def compute_krum_score(client):
        squares = sorted(
            ((rows[client] - rows[other])[PARAMETERS] ** 2).sum() for other in remaining if other != client
        )
        return sum(squares[: max(1, len(remaining) - attackers - 2)])

    while len(selected) < count - 2 * attackers:
        selected.append(min(remaining, key=compute_krum_score))
        remaining.remove(selected[-1])

    def compute_nearest_mean(column):
        median = np.median(column)
        return np.mean(sorted(column, key=lambda value: abs(value - median))[: count - 4 * attackers])

    change, report = run_round(make_job("bulyan", defence__attackers=attackers), rows)
    assert list(report.rejected) == remaining and np.abs(change).max() <= np.abs(rows[attackers:]).max()
    assert_close(
        change[get_slice("last")], list(map(compute_nearest_mean, rows[sorted(selected), get_slice("last")].T))
    )


def test_foolsgold_weights_by_the_logit_of_pardoned_similarity():
    rows = make_honest_rows(5)
    rows[1], rows[3] = rows[0] + rows[1] / 8, rows[2] + rows[3]
    output = get_slice("last")
    rows[:, get_slice("third")] = rows[:, output]
    directions = rows[:, output] / np.linalg.norm(rows[:, output], axis=1, keepdims=True)
    cosines = directions @ directions.T - np.eye(5)
    max_cosines = cosines.max(axis=1)
    trust = np.array(
        [1 - max(cosines[i, j] * min(1, max_cosines[i] / max_cosines[j]) for j in range(5)) for i in range(5)]
    )
    trust = np.minimum(trust / trust.max(), 0.99)
    weights = np.clip(np.log(trust / (1 - trust)) + 0.5, 0, 1)
    change, report = run_round(make_job("foolsgold"), rows)
    assert list(report.rejected) == np.flatnonzero(weights == 0).tolist() and not weights[:2].any()
    assert_close(change, np.average(rows, axis=0, weights=weights), 1e-9)


def test_foolsgold_rejects_sybils_from_an_earlier_round_that_differ_in_this_one():
    first, second = 8 * make_honest_rows(), make_honest_rows(seed=1)
    first[1] = first[0]
    assert not run_round(make_job("foolsgold"), second)[1].rejected
    assert list(run_round(make_job("foolsgold"), second, run_round(make_job("foolsgold"), first)[1])[1].rejected) == [
        0,
        1,
    ]


def test_flame_keeps_the_majoritys_direction_and_clips_to_the_median_of_all():
    rows = make_honest_rows() * np.arange(1, 11)[:, None]
    rows[:3] *= -1
    change, report = run_round(make_job("flame", defence__noise=0.0), rows)
    assert len(report.accepted) > 5 and {0, 1, 2} <= report.rejected.keys()
    assert_close(change[PARAMETERS], clip_to_median_norm(rows)[list(report.accepted)].mean(axis=0))


def test_dp_noise_clips_to_the_median_norm():
    rows = make_honest_rows() * np.arange(1, 11)[:, None]
    assert_close(
        run_round(make_job("dp-noise", defence__noise=0.0), rows)[0][PARAMETERS], clip_to_median_norm(rows).mean(axis=0)
    )


@pytest.mark.parametrize("defence", ["dp-noise", "flame"])
def test_noise_has_the_stated_deviation_skips_buffers_and_differs_between_rounds(defence):
    rows = 4 * make_honest_rows()
    deviation = 0.1 * (np.median(np.linalg.norm(rows[:, PARAMETERS], axis=1)) if defence == "flame" else 1)
    noiseless, report = run_round(make_job(defence, defence__noise=0.0), rows)
    first, repeated, second = (
        run_round(make_job(defence, defence__noise=0.1), rows, previous_report)[0] - noiseless
        for previous_report in (None, None, report)
    )
    assert first[PARAMETERS].std() == pytest.approx(deviation, rel=0.1) and not first[BUFFERS].any()
    assert (first == repeated).all() and abs(np.corrcoef(first, second)[0, 1]) < 0.15
