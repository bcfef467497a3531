"""Selecting, merging and pseudo-labelling the shared pool."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedloom
from fedloom.data.pool.contributions import Contribution, merge_contributions, select_contribution
from fedloom.data.samples import Samples, SampleSchema
from fedloom.job import PoolSettings
from fedloom.tensors import weights
from fedloom.tensors.weights import MalformedError
from fedloom.training.pseudo_labelling import WARM_UP_ROUNDS, PoolMixer
from fedloom.training.torch_model import TorchModel
from tests.core.synthetic_rounds import assert_close, make_job

SCHEMA = SampleSchema(shape=(4,), dtype="float32", class_count=3)
RNG = np.random.default_rng(0)
LOCAL_SAMPLES, OTHER_SAMPLES = (
    Samples(RNG.random((count, 4), np.float32), RNG.integers(0, 3, count)) for count in (100, 10)
)
LABELLED = PoolSettings(alpha=0.2, labels=True)


def list_row_bytes(samples):
    return [row.tobytes() for row in samples.inputs]


@pytest.fixture
def torch_model():
    return TorchModel("linear", SCHEMA, torch.device("cpu"), seed=0)


@given(st.integers(0, 100), st.integers(0, 100), st.randoms(use_true_random=True))
def test_a_smaller_alpha_selects_a_subset_of_a_larger_one(first, second, random):
    smaller, larger = sorted((first, second))
    small = select_contribution(LOCAL_SAMPLES, PoolSettings(alpha=smaller / 100))
    large = select_contribution(
        LOCAL_SAMPLES[np.array(random.sample(range(100), 100))], PoolSettings(alpha=larger / 100, labels=True)
    )
    assert (len(small), len(large)) == (smaller, larger) and set(list_row_bytes(small)) <= set(
        list_row_bytes(large)
    ) <= set(list_row_bytes(LOCAL_SAMPLES))


def test_the_pool_does_not_depend_on_the_seed(tmp_path):
    def simulate_pool(seed):
        job = make_job(seed=seed, rounds=1, model__name="linear", data__clients=1, pool__alpha=0.1)
        return fedloom.simulate(job, tmp_path / str(seed), workers=1).pool

    assert (first := simulate_pool(1)) == simulate_pool(2) and first.samples > 100


def test_labels_are_contributed_only_if_the_job_requires_them():
    assert list(weights.from_bytes(select_contribution(LOCAL_SAMPLES, PoolSettings(alpha=0.2)).to_bytes())) == [
        "inputs"
    ]
    contribution = select_contribution(LOCAL_SAMPLES, LABELLED)
    assert contribution.labels.tolist() == [
        LOCAL_SAMPLES.labels[list_row_bytes(LOCAL_SAMPLES).index(row)] for row in list_row_bytes(contribution)
    ]
    with pytest.raises(MalformedError, match="just inputs"):
        Contribution.from_bytes(contribution.to_bytes(), SCHEMA, PoolSettings(alpha=0.2))


@pytest.mark.parametrize(
    ("inputs", "labels", "reason"),
    [
        (LOCAL_SAMPLES.inputs * np.nan, LOCAL_SAMPLES.labels, "NaN"),
        (LOCAL_SAMPLES.inputs[:, :3], LOCAL_SAMPLES.labels, r"not float32\[4\]"),
        (LOCAL_SAMPLES.inputs, LOCAL_SAMPLES.labels + 1, "outside 0 to 2"),
        (LOCAL_SAMPLES.inputs, LOCAL_SAMPLES.labels[1:], "labels are not one"),
    ],
)
def test_a_contribution_that_does_not_match_the_schema_is_refused(inputs, labels, reason):
    with pytest.raises(MalformedError, match=reason):
        Contribution.from_bytes(Contribution(inputs, labels).to_bytes(), SCHEMA, LABELLED)


def test_the_pool_is_deduplicated_and_independent_of_contributor_order():
    contributions = [
        Contribution(subset.inputs, subset.labels)
        for subset in (LOCAL_SAMPLES[:30], LOCAL_SAMPLES[20:50], LOCAL_SAMPLES[:1])
    ]
    pool = merge_contributions(contributions, SCHEMA, LABELLED)
    assert sorted(list_row_bytes(pool)) == sorted(list_row_bytes(LOCAL_SAMPLES[:50]))
    assert pool.to_bytes() == merge_contributions(contributions[::-1], SCHEMA, LABELLED).to_bytes()
    assert len(merge_contributions([], SCHEMA, LABELLED)) == 0


def test_a_client_trains_on_its_own_contribution_only_once(torch_model):
    pool = merge_contributions(
        [select_contribution(LOCAL_SAMPLES, LABELLED), Contribution(OTHER_SAMPLES.inputs, OTHER_SAMPLES.labels)],
        SCHEMA,
        LABELLED,
    )
    mixed, expected = (
        PoolMixer(pool, torch_model).extend_samples(LOCAL_SAMPLES, 0, 1, torch_model.get_weights()),
        Samples.from_parts([LOCAL_SAMPLES, OTHER_SAMPLES]),
    )
    assert sorted(zip(list_row_bytes(mixed), mixed.labels, strict=True)) == sorted(
        zip(list_row_bytes(expected), expected.labels, strict=True)
    )


def test_an_unlabelled_pool_is_unused_in_warm_up_and_then_pseudo_labelled_each_round(torch_model):
    mixer, initial_weights = PoolMixer(Contribution(OTHER_SAMPLES.inputs, None), torch_model), torch_model.get_weights()
    assert all(
        mixer.extend_samples(LOCAL_SAMPLES, 0, number, initial_weights) is LOCAL_SAMPLES
        for number in range(1, WARM_UP_ROUNDS + 1)
    )
    for offset in (1, 2):
        model = {name: offset * tensor for name, tensor in initial_weights.items()}
        exponentials = np.exp(OTHER_SAMPLES.inputs @ model["fc.weight"].T + model["fc.bias"])
        mixed = mixer.extend_samples(LOCAL_SAMPLES, 0, WARM_UP_ROUNDS + offset, model)
        assert_close(mixed.labels[: len(LOCAL_SAMPLES)], np.eye(3)[LOCAL_SAMPLES.labels])
        pseudo_labels = mixed.labels[len(LOCAL_SAMPLES) :]
        assert_close(
            pseudo_labels / pseudo_labels.sum(axis=1, keepdims=True),
            exponentials / exponentials.sum(axis=1, keepdims=True),
            1e-6,
        )


@pytest.mark.parametrize(("class_count", "expected_weight"), [(1, 3), (2, 1.5)])
def test_an_unlabelled_pool_weighs_more_for_a_client_with_fewer_classes(torch_model, class_count, expected_weight):
    local_samples = Samples(LOCAL_SAMPLES.inputs, np.arange(len(LOCAL_SAMPLES)) % class_count)
    mixed = PoolMixer(Contribution(OTHER_SAMPLES.inputs, None), torch_model).extend_samples(
        local_samples, 0, WARM_UP_ROUNDS + 1, torch_model.get_weights()
    )
    assert_close(mixed.labels[len(local_samples) :].sum(axis=1), expected_weight, 1e-5)


@given(st.integers(0, 2), st.integers(0, 100))
def test_trimming_removes_a_minoritys_trigger_and_duplicates_no_local_sample(attacker_count, seed):
    schema = SampleSchema(shape=(1, 6, 6), dtype="uint8", class_count=3)
    images = np.random.default_rng(seed).integers(0, 256, (5, 40, *schema.shape), np.uint8)
    images[..., 0, :] = 0
    images[:attacker_count, ..., 0, :] = 255
    pool = merge_contributions([Contribution(inputs, None) for inputs in images], schema, PoolSettings(alpha=0.2))
    assert len(pool) == 200 and not pool.inputs[..., 0, :].any() and pool.inputs[..., 1:, :].std() > 70

    torch_model, local_samples = (
        TorchModel("linear", schema, torch.device("cpu"), 0),
        Samples(images[4], np.zeros(40, np.int64)),
    )
    assert (
        len(
            PoolMixer(pool, torch_model).extend_samples(local_samples, 4, WARM_UP_ROUNDS + 1, torch_model.get_weights())
        )
        == 200
    )
