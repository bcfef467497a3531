import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom import UserError
from fedloom.data.partitioning import assign_by_class_distribution, partition_rows
from fedloom.job import DataSettings

LABELS = np.arange(2000) % 10
seeded = settings(derandomize=True, deadline=None, max_examples=40)
seeds = st.integers(0, 2**32)


def partition_and_check(seed, **data):
    partitions = partition_rows(DataSettings(**data), LABELS, np.random.default_rng(seed))
    rows = np.concatenate(partitions)
    assert len(partitions) == data["clients"] and all(map(len, partitions)) and len(set(rows.tolist())) == len(rows)
    return partitions


@seeded
@given(seeds, st.integers(1, 40), st.floats(0.01, 1))
def test_a_fraction_beta_of_a_partition_is_from_its_primary_class(seed, client_count, beta):
    for client_index, rows in enumerate(
        partition_and_check(seed, clients=client_count, beta=beta, samples_per_client=20)
    ):
        primary_count = round(beta * 20)
        assert (
            len(rows) == 20
            and primary_count
            <= (LABELS[rows] == client_index % 10).sum()
            <= primary_count + (20 - primary_count) // 10 + 1
        )


@seeded
@given(seeds, st.sampled_from([2, 100, 2000]), st.sampled_from([0.001, 0.1, 1.0, 100.0]))
def test_dirichlet_assigns_every_row_and_leaves_no_partition_empty(seed, client_count, concentration):
    assert sum(map(len, partition_and_check(seed, clients=client_count, dirichlet=concentration))) == len(LABELS)


def test_a_client_with_several_portions_gets_that_many_times_the_samples():
    partitions = partition_and_check(1, clients=4, samples_per_client=20, portions=[5, 2])
    assert list(map(len, partitions)) == [100, 40, 20, 20] and len(np.unique(np.concatenate(partitions))) == 180


def test_a_lower_concentration_is_more_skewed():
    def measure_skew(concentration):
        partitions = partition_and_check(1, clients=100, dirichlet=concentration)
        return np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in partitions])

    assert measure_skew(0.1) > 0.6 > measure_skew(1.0) > measure_skew(100.0)


def test_an_infeasible_partition_reports_the_largest_feasible_size():
    with pytest.raises(UserError, match="samples_per_client to at most 200"):
        partition_and_check(1, clients=3, beta=1.0, samples_per_client=300)


def test_test_samples_are_assigned_by_class_distribution():
    owners = assign_by_class_distribution(np.array([0, 0, 0, 0, 1, 1]), np.array([[30, 0], [10, 0], [0, 7]]))
    assert owners.tolist() == [0, 0, 0, 1, 2, 2]
