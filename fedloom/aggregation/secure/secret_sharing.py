"""An update as three replicated secret shares (Araki et al., CCS 2016), in one file that anyone may store.

Each share is the key stream of a random seed. The file holds the update minus all three streams, which the holders of
share 0 add to their stream; each seed's salted hash; and, encrypted for each organisation, its two seeds and their
salts. The file's digest on the ledger thus commits the node to every share.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.keys import (
    KEY_BYTES,
    RING,
    KeyStream,
    derive_shared_key,
    get_public_key,
    get_share_indices,
)
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.tensors.update import EXPONENTS_KEY, Update, decode_labelled_tensors, encode_labelled_tensors
from fedloom.tensors.weights import Array, MalformedError, TensorType, Weights

_SALTED_SEED_BYTES = 2 * KEY_BYTES
_CIPHERTEXT_BYTES = KEY_BYTES + 2 * _SALTED_SEED_BYTES + 16
"""An ephemeral public key, two salted seeds and the authentication tag."""
_NONCE = bytes(12)
"""A constant nonce is safe, because each key encrypts one message."""
_MASKED_VALUES_KEY, _COMMITMENTS_KEY, _ENCRYPTED_SEEDS_KEY = "<rest>", "<commitments>", "<boxes>"


@dataclass(frozen=True)
class SecretShares:
    """One organisation's two shares of an update."""

    masked_values: Array
    seeds: dict[int, bytes]
    """By share index."""


@dataclass(frozen=True)
class SharedUpdate:
    """The parsed file of a secret-shared update."""

    label: bytes
    metadata: Update
    masked_values: Array
    commitments: Array
    encrypted_seeds: Array

    def decrypt_shares(self, organisation_index: int, key: X25519PrivateKey) -> SecretShares:
        """Return the organisation's shares. Raise MalformedError unless they decrypt and match their commitments."""
        ciphertext = self.encrypted_seeds[organisation_index].tobytes()
        try:
            cipher = AESGCM(derive_shared_key(key, ciphertext[:KEY_BYTES], "box", self.label, organisation_index))
            plaintext = cipher.decrypt(_NONCE, ciphertext[KEY_BYTES:], None)
        except (InvalidTag, ValueError):
            raise MalformedError(Reason(ReasonCode.UNDECRYPTABLE_SHARES)) from None
        seeds, salted_seeds = {}, (plaintext[:_SALTED_SEED_BYTES], plaintext[_SALTED_SEED_BYTES:])
        for share_index, salted_seed in zip(get_share_indices(organisation_index), salted_seeds, strict=True):
            if _compute_commitment(salted_seed) != self.commitments[share_index].tobytes():
                raise MalformedError(Reason(ReasonCode.WRONG_COMMITMENT))
            seeds[share_index] = salted_seed[:KEY_BYTES]
        return SecretShares(self.masked_values, seeds)


def encode_shared_update(grouping: TensorGrouping, update: Update, label: bytes, public_keys: Sequence[bytes]) -> bytes:
    """Split `update` into new random shares, and return its file. `public_keys` are in the job's order."""
    salted_seeds = [secrets.token_bytes(_SALTED_SEED_BYTES) for _ in range(3)]
    masked_values = grouping.flatten_update(update).astype("<i8")
    for salted_seed in salted_seeds:
        masked_values -= KeyStream(salted_seed[:KEY_BYTES]).read_elements(grouping.size).view("<i8")
    ciphertexts = []
    for organisation_index, public_key in enumerate(public_keys):
        ephemeral_key = X25519PrivateKey.generate()
        cipher = AESGCM(derive_shared_key(ephemeral_key, public_key, "box", label, organisation_index))
        plaintext = b"".join(salted_seeds[share_index] for share_index in get_share_indices(organisation_index))
        ciphertexts.append(get_public_key(ephemeral_key) + cipher.encrypt(_NONCE, plaintext, None))
    metadata = grouping.extract_metadata(update)
    tensors = {
        EXPONENTS_KEY: np.array([change.exponent for change in metadata.changes.values()], np.int16),
        _MASKED_VALUES_KEY: masked_values,
        _COMMITMENTS_KEY: np.frombuffer(b"".join(map(_compute_commitment, salted_seeds)), np.uint8).reshape(3, -1),
        _ENCRYPTED_SEEDS_KEY: np.frombuffer(b"".join(ciphertexts), np.uint8).reshape(3, -1),
        **metadata.integer_buffers,
    }
    return encode_labelled_tensors(tensors, label)


def decode_shared_update(
    grouping: TensorGrouping, previous_model: Weights, content: bytes, label: bytes, sample_count: int
) -> SharedUpdate:
    """Parse a secret-shared update's file. Raise MalformedError if its label or tensors are not the expected ones."""
    counter_names = grouping.group_layout.integer_buffers
    expected: dict[str, TensorType] = {
        _MASKED_VALUES_KEY: ((grouping.size,), np.dtype(np.int64)),
        EXPONENTS_KEY: ((len(grouping.spans),), np.dtype(np.int16)),
        _COMMITMENTS_KEY: ((3, 32), np.dtype(np.uint8)),
        _ENCRYPTED_SEEDS_KEY: ((3, _CIPHERTEXT_BYTES), np.dtype(np.uint8)),
        **{name: (previous_model[name].shape, previous_model[name].dtype) for name in counter_names},
    }
    tensors = decode_labelled_tensors(content, label, expected)
    integer_buffers = {name: tensors[name].copy() for name in counter_names}
    metadata = grouping.build_metadata(tensors[EXPONENTS_KEY].tolist(), integer_buffers, sample_count)
    masked_values = tensors[_MASKED_VALUES_KEY].view(RING)
    return SharedUpdate(label, metadata, masked_values, tensors[_COMMITMENTS_KEY], tensors[_ENCRYPTED_SEEDS_KEY])


def _compute_commitment(salted_seed: bytes) -> bytes:
    return hashlib.sha256(salted_seed).digest()
