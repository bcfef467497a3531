from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedloom.aggregation.secure import keys, secret_sharing
from fedloom.aggregation.secure.grouping import MAX_SQUARED_NORM, align_exponents
from fedloom.aggregation.secure.sum_weights import MAX_WEIGHT_RATIO, MixingPolicy
from fedloom.aggregation.secure.transcript import PROJECTION_BOUND, TOO_LARGE_REASON, DisputeError
from fedloom.job import PrivacySettings
from fedloom.metrics.rejection_reasons import TOO_FEW_NODES_REASON
from fedloom.tensors import weights
from fedloom.tensors.update import QuantisedTensor, Update, make_label
from fedloom.tensors.weights import Layout, MalformedError
from tests.core.synthetic_rounds import aggregate_plaintext
from tests.privacy.protocol import (
    GROUPING,
    INITIAL_MODEL,
    LAYOUT,
    PRIVATE_KEYS,
    PUBLIC_KEYS,
    InProcessRound,
    add_to_values,
    make_corruption,
    make_random_updates,
    make_secure_job,
    share_update,
    simulate_round,
)

FEDAVG_JOB = make_secure_job()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.lists(st.sampled_from([0, 1e-4, 0.7, 1, 1, 1.3, 1.8, 50]), max_size=9),
    st.sampled_from(["default", "fld", "none"]),
    st.sampled_from(["equal", "samples"]),
)
def test_three_organisations_compute_the_same_bits_as_a_simulation(sizes, defence, weighting):
    job = make_secure_job(defence=defence, federation={"weighting": weighting})
    updates = make_random_updates(job, sizes, sample_counts=[7 + 31 * client_index for client_index in range(9)])

    model, report = InProcessRound(job, updates).compute_result()

    expected_model, expected_report = simulate_round(job, updates)
    assert (weights.to_bytes(model), report) == (weights.to_bytes(expected_model), expected_report)


@pytest.mark.parametrize("defence", ["default", "fld", "none"])
def test_an_ordinary_round_gives_the_plaintext_report_and_parameters(defence):
    job = make_secure_job(defence=defence)
    updates = make_random_updates(job, [1, 1.1, 0.9, 1, 1.7, 1, 1.2, 1, 1 if defence == "none" else 30])
    plaintext_job = job.model_copy(update={"privacy": PrivacySettings(merge=True)})

    model, report = InProcessRound(job, updates).compute_result()

    expected_model, expected = aggregate_plaintext(plaintext_job, LAYOUT, INITIAL_MODEL, updates, None)
    assert (report.accepted, report.rejected, report.flags) == (
        expected.accepted,
        expected.rejected,
        expected.flags,
    )
    assert (8 in report.rejected) == (defence != "none")
    for name in (*LAYOUT.parameters, "n.num_batches_tracked"):
        assert np.array_equal(model[name], expected_model[name])


def test_step_counters_are_the_only_integer_buffers_that_leave_a_node():
    updates = make_random_updates(FEDAVG_JOB, [1] * 9)
    assert list(share_update(updates[0]).metadata.integer_buffers) == ["n.num_batches_tracked"]
    model, _ = InProcessRound(FEDAVG_JOB, updates).compute_result()
    assert (model["n.num_batches_tracked"], model["seen"]) == (9, 0)


def test_small_tensors_are_measured_only_with_their_neighbours():
    assert [len(span) for span in GROUPING.spans] == [4970, 301, 300]
    assert len(share_update(make_random_updates(FEDAVG_JOB, [1])[0]).metadata.changes) == 3


def test_an_organisation_decrypts_its_two_shares_and_no_other():
    file = share_update(make_random_updates(FEDAVG_JOB, [1])[0])
    for organisation_index, key in enumerate(PRIVATE_KEYS):
        assert set(file.decrypt_shares(organisation_index, key).seeds) == {0, 1, 2} - {organisation_index}
        for other in {0, 1, 2} - {organisation_index}:
            with pytest.raises(MalformedError, match="cannot be decrypted"):
                file.decrypt_shares(other, key)


def unmask_values(file, seeds):
    return (
        file.masked_values + sum(keys.KeyStream(seed).read_elements(GROUPING.size) for seed in seeds.values())
    ).view(np.int64)


def test_one_organisations_shares_are_independent_of_the_update_but_two_can_reconstruct_it():
    update = make_random_updates(FEDAVG_JOB, [1])[0]
    file, row = share_update(update), GROUPING.flatten_update(update)
    for organisation_index, key in enumerate(PRIVATE_KEYS):
        partly_unmasked = unmask_values(file, file.decrypt_shares(organisation_index, key).seeds)
        for byte in partly_unmasked.view(np.uint8).reshape(-1, 8).T:
            for part in (row >> 13 > 0, row & 3):
                assert stats.chi2_contingency(stats.contingency.crosstab(byte >> 5, part).count).pvalue > 1e-9
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-9
    assert np.array_equal(
        unmask_values(
            file, file.decrypt_shares(0, PRIVATE_KEYS[0]).seeds | file.decrypt_shares(1, PRIVATE_KEYS[1]).seeds
        ),
        row,
    )


def test_a_node_cannot_give_the_two_holders_of_a_share_different_ones():
    update = make_random_updates(FEDAVG_JOB, [1])[0]
    first, other = share_update(update), share_update(update)
    mixed = replace(
        first, encrypted_seeds=np.stack([first.encrypted_seeds[0], other.encrypted_seeds[1], first.encrypted_seeds[2]])
    )
    mixed.decrypt_shares(0, PRIVATE_KEYS[0])
    with pytest.raises(MalformedError, match="commitment"):
        mixed.decrypt_shares(1, PRIVATE_KEYS[1])


def test_a_node_cannot_submit_anothers_shares_as_its_own():
    content = secret_sharing.encode_shared_update(
        GROUPING, make_random_updates(FEDAVG_JOB, [1])[0], make_label("job", 1, 0), PUBLIC_KEYS
    )
    other_label = make_label("job", 1, 1)
    with pytest.raises(MalformedError, match="another job, round or node"):
        secret_sharing.decode_shared_update(GROUPING, INITIAL_MODEL, content, other_label, 1)
    relabelled = weights.to_bytes(weights.from_bytes(content) | {"<label>": np.frombuffer(other_label, np.uint8)})
    with pytest.raises(MalformedError, match="cannot be decrypted"):
        secret_sharing.decode_shared_update(GROUPING, INITIAL_MODEL, relabelled, other_label, 1).decrypt_shares(
            0, PRIVATE_KEYS[0]
        )


@pytest.mark.parametrize("name", ["<rest>", "<exponents>", "<commitments>", "<boxes>"])
def test_a_file_with_a_truncated_tensor_is_refused(name):
    tensors = weights.from_bytes(
        secret_sharing.encode_shared_update(GROUPING, make_random_updates(FEDAVG_JOB, [1])[0], b"label", PUBLIC_KEYS)
    )
    with pytest.raises(MalformedError, match=name):
        secret_sharing.decode_shared_update(
            GROUPING, INITIAL_MODEL, weights.to_bytes(tensors | {name: tensors[name][1:]}), b"label", 1
        )


def test_a_low_order_public_key_is_detected():
    assert keys.is_public_key(PUBLIC_KEYS[0])
    assert not keys.is_public_key(bytes(32))


def test_an_overflowing_value_leaves_the_gram_matrix_unchanged():
    """The projections exist to detect such a value."""
    updates = make_random_updates(FEDAVG_JOB, [1] * 9)
    malicious = updates | {0: add_to_values(updates[0], "a.weight", [-(2**63)] * 2)}
    for client_index, update in updates.items():  # 2^63 times an even number is zero
        update.changes["a.weight"].values[:2] &= ~1
        malicious[client_index].changes["a.weight"].values[:2] &= ~1

    def reveal_grams(updates):
        secure_round = InProcessRound(FEDAVG_JOB, updates)
        parts = (
            holder.compute_grams(list(shares.values()))
            for holder, shares in zip(secure_round.holders, secure_round.shares, strict=True)
        )
        return sum(np.frombuffer(part, np.uint64) for part in parts)

    assert np.array_equal(reveal_grams(malicious), reveal_grams(updates))


@pytest.mark.parametrize(
    "addends", [[-(2**63)], [-(2**63)] * 2, [2**32], [2**62, -(2**62)], [2**26] * 4096, [PROJECTION_BOUND // 2] * 512]
)
def test_an_update_that_could_overflow_is_excluded_before_any_inner_product_is_revealed(addends):
    updates = make_random_updates(FEDAVG_JOB, [1] * 9)
    secure_round = InProcessRound(FEDAVG_JOB, updates | {0: add_to_values(updates[0], "a.weight", addends)})

    model, report = secure_round.compute_result()

    assert report.rejected == {0: TOO_LARGE_REASON}
    assert len(secure_round.read_reveal("grams", "A")) == len(GROUPING.spans) * 8 * 8 * 8
    del updates[0]
    assert weights.to_bytes(model) == weights.to_bytes(simulate_round(FEDAVG_JOB, updates)[0])


def test_a_large_value_that_passes_the_projections_is_rejected_by_the_defence():
    job = make_secure_job(defence="default")
    updates = make_random_updates(job, [1] * 9)
    updates[0] = add_to_values(updates[0], "a.weight", [PROJECTION_BOUND // 2])
    _, report = InProcessRound(job, updates).compute_result()
    assert list(report.rejected) == [0]
    assert report.rejected[0] != TOO_LARGE_REASON


def test_an_honest_update_of_a_large_model_is_scaled_to_pass_the_projections():
    update = Update({"w": QuantisedTensor(np.full(3_000_000, 32_000, np.int16), -20)}, {}, 1)
    change = align_exponents(Layout(parameters=("w",)), update, FEDAVG_JOB.privacy).changes["w"]
    assert (change.values[0], change.exponent) == (16_000, -19)
    assert 3_000_000 * 16_000**2 <= MAX_SQUARED_NORM <= (PROJECTION_BOUND / 5) ** 2


def test_each_round_has_new_projections_that_no_single_organisation_can_predict():
    first, second = (InProcessRound(FEDAVG_JOB, {}, round_number) for round_number in (1, 2))
    assert first.revealed.projection_seed != second.revealed.projection_seed
    seeds = [{content[:16], content[16:]} for content in (holder.derive_random_seeds() for holder in first.holders)]
    assert all(len(set.union(*seeds) - known_seeds) == 1 for known_seeds in seeds)


def test_shares_of_the_gram_matrices_have_a_new_mask_in_each_round():
    updates = make_random_updates(FEDAVG_JOB, [1] * 9)
    first, second = InProcessRound(FEDAVG_JOB, updates, 1), InProcessRound(FEDAVG_JOB, updates, 2)
    shares = list(first.shares[0].values())
    masks = np.frombuffer(first.holders[0].compute_grams(shares), np.uint64) - np.frombuffer(
        second.holders[0].compute_grams(shares), "u8"
    )
    assert len(set(masks.tolist())) == len(masks)
    assert first.holders[0].compute_grams(shares) == first.holders[0].compute_grams(shares)


@pytest.mark.parametrize("name", ["A", "B", "C"])
@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("step", ["coins", "projections", "sum"])
def test_no_organisation_can_falsify_a_seed_a_projection_or_the_sum(step, position, name):
    secure_round = InProcessRound(FEDAVG_JOB, make_random_updates(FEDAVG_JOB, [1] * 9))
    secure_round.corruptions[step, name] = make_corruption(position, 1)
    with pytest.raises(DisputeError, match=f"{name}.* differ on the {step}"):
        secure_round.compute_result()


@pytest.mark.parametrize(
    "corrupt_file", [make_corruption(0, -(2**62)), make_corruption(1, 1), lambda content: content[8:]]
)
def test_impossible_gram_matrices_prevent_revealing_the_sum(corrupt_file):
    secure_round = InProcessRound(FEDAVG_JOB, make_random_updates(FEDAVG_JOB, [1] * 9))
    secure_round.corruptions["grams", "B"] = corrupt_file
    with pytest.raises(DisputeError):
        secure_round.read_reveal("sum", "A")


def test_a_dishonest_organisation_can_bias_the_defence_but_not_isolate_a_node():
    job = make_secure_job(defence="default")
    updates = make_random_updates(job, [1] * 9)

    def make_norm_inflation(*client_indices):
        def corrupt_file(content):
            grams = np.frombuffer(content, np.int64).reshape(-1, 9, 9).copy()
            grams[:, client_indices, client_indices] += 2**50
            return grams.tobytes()

        return corrupt_file

    secure_round = InProcessRound(job, updates)
    secure_round.corruptions["grams", "A"] = make_norm_inflation(1)
    assert list(secure_round.compute_result()[1].rejected) == [1]

    secure_round = InProcessRound(make_secure_job(defence="default", privacy={"min_mix": 3}), updates)
    secure_round.corruptions["grams", "A"] = make_norm_inflation(1, 2, 4, 5)
    model, report = secure_round.compute_result()
    assert (report.accepted, report.rejected[7], model) == ((), TOO_FEW_NODES_REASON, INITIAL_MODEL)
    assert not secure_round.revealed.sum_weights.any()


def test_no_sum_is_revealed_with_one_node_from_outside_an_organisation():
    updates = make_random_updates(FEDAVG_JOB, [1] * 9)
    secure_round = InProcessRound(FEDAVG_JOB, {client_index: updates[client_index] for client_index in (0, 3, 6, 1)})

    model, report = secure_round.compute_result()

    assert (model, report.accepted, set(report.rejected.values())) == (INITIAL_MODEL, (), {TOO_FEW_NODES_REASON})
    assert not any(secure_round.read_reveal("sum", "B")[:-32])


def test_all_zero_updates_do_not_count_towards_min_mix():
    secure_round = InProcessRound(FEDAVG_JOB, make_random_updates(FEDAVG_JOB, [1, 1, 0, 1, 0, 0, 1, 0, 0]))
    assert not secure_round.revealed.sum_weights.any()


@pytest.mark.parametrize(("size", "sample_count"), [(2**17, 10), (1, 1_000_000)])
def test_very_unequal_weights_do_not_separate_the_terms_of_a_sum(size, sample_count):
    job = make_secure_job(client_count=3, federation={"weighting": "samples"})
    updates = make_random_updates(job, [1, size, 1], sample_counts=[10, sample_count, 10])
    heavy, light = InProcessRound(job, updates).revealed.sum_weights[0, 1:]
    assert 0 < light <= heavy <= MAX_WEIGHT_RATIO * 2 * light


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(-120, 40), st.integers(0, 2)), max_size=12), st.integers(2, 4))
def test_integer_weights_have_ten_bits_and_mix_enough_nodes_outside_each_organisation(nodes, min_mix):
    float_weights, exponents, owners = (
        np.array([node[index] for node in nodes], dtype) for index, dtype in enumerate("dii")
    )
    actual, _ = MixingPolicy(min_mix, dict(enumerate(owners))).quantise_weights(
        float_weights, exponents, range(len(nodes))
    )
    assert ((actual >= 0) & (actual < 1024)).all()
    if actual.any():
        for organisation in range(3):
            assert (actual[owners != organisation] * MAX_WEIGHT_RATIO >= actual.max()).sum() >= min_mix
