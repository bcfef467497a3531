import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedloom
from fedloom.common.errors import UserError
from fedloom.tensors.update import quantise_tensor
from tests.privacy import models

pytest.importorskip("gmpy2")

from fedloom.experiments.paillier import cryptosystem, masked_fld


@pytest.fixture(scope="module")
def key():
    return masked_fld.get_process_key()


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=70))
def test_any_values_round_trip_through_encryption(key, values):
    ciphertexts = key.public_key.encrypt_values(np.array(values, np.int64))
    assert len(ciphertexts) == -(-len(values) // cryptosystem.SLOT_COUNT)
    assert key.decrypt_values(ciphertexts, len(values)).tolist() == values


def test_a_key_has_2048_bits_and_encrypts_differently_each_time(key):
    assert key.public_key.n.bit_length() == 2048
    assert key.public_key.encrypt_values(np.arange(3)) != key.public_key.encrypt_values(np.arange(3))


def test_ciphertexts_interoperate_with_python_paillier(key):
    phe = pytest.importorskip("phe")
    phe_public_key = phe.PaillierPublicKey(int(key.public_key.n))
    phe_private_key = phe.PaillierPrivateKey(phe_public_key, int(key.p), int(key.q))
    values = np.arange(-15, 16) * 1_000_003

    (our_ciphertext,) = key.public_key.encrypt_values(values)
    assert (
        cryptosystem.unpack_values([phe_private_key.raw_decrypt(int(our_ciphertext))], phe_public_key.n).tolist()
        == values.tolist()
    )
    assert (
        phe_private_key.decrypt(
            phe.EncryptedNumber(phe_public_key, int(key.public_key.encrypt_values(np.array([-42]))[0]))
        )
        == -42
    )

    phe_ciphertext = phe_public_key.raw_encrypt(cryptosystem.pack_values(values)[0] % phe_public_key.n)
    assert (
        key.decrypt_values(
            key.public_key.add_ciphertexts([our_ciphertext], key.public_key.multiply_ciphertexts([phe_ciphertext], 2)),
            31,
        ).tolist()
        == (3 * values).tolist()
    )

    phe_public_key, phe_private_key = phe.generate_paillier_keypair(n_length=2048)
    assert cryptosystem.PrivateKey(phe_private_key.p, phe_private_key.q).decrypt_values(
        [phe_public_key.encrypt(-7).ciphertext()], 1
    ).tolist() == [-7]


def test_the_key_holder_can_reconstruct_every_update_from_the_published_average(key):
    rng = np.random.default_rng(0)
    changes = [quantise_tensor(rng.normal(0, size, 100).astype(np.float32)) for size in (1, 2, 0.5, 1, 3)]
    tensor = masked_fld.EncryptedTensor(key.public_key, changes)
    true_values = np.stack(
        [change.values.astype(np.int64) << (change.exponent - tensor.unit_exponent) for change in changes]
    )

    masked = masked_fld.decrypt_masked_values(key, tensor)
    average = (
        key.decrypt_values(tensor.compute_weighted_sum(dict.fromkeys(range(4), 1)), 100) / 4
    )  # the last client was rejected

    assert np.median(np.abs(masked)) > 2**58
    differences = masked - masked[0]
    assert np.array_equal(differences - differences[:4].mean(axis=0) + average, true_values)


@pytest.mark.parametrize("weighting", ["equal", "samples"])
def test_the_paillier_mode_gives_the_results_of_plaintext_fld(tmp_path, weighting):
    attack = {"name": "single-shot", "clients": [0], "start_round": 2}
    job = models.make_job_settings(
        "smallest", defence={"name": "fld"}, attack=attack, federation={"weighting": weighting}
    )

    plaintext_result = fedloom.simulate(job, tmp_path / "plain", workers=1)
    paillier_result = fedloom.simulate(job | {"privacy": {"mode": "paillier"}}, tmp_path / "private", workers=1)

    assert "0" in paillier_result.rounds[1].rejected
    for actual, expected in zip(paillier_result.rounds, plaintext_result.rounds, strict=True):
        assert actual.model_dump(exclude={"seconds"}) == expected.model_dump(exclude={"seconds"})


def test_the_paillier_mode_is_refused_on_a_ledger(tmp_path):
    with pytest.raises(UserError, match="its key holder can rebuild every update"):
        fedloom.run(models.make_job_settings(defence={"name": "fld"}, privacy={"mode": "paillier"}), tmp_path)
