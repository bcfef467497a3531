"""Key derivation, key agreement and pseudo-random streams for secret sharing."""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedloom.tensors.weights import Array

KEY_BYTES = 32
RING = np.dtype("<u8")
"""The dtype of shares, which are integers modulo 2^64."""


class KeyStream:
    """A pseudo-random stream: AES-256 in counter mode. A key must be used for one purpose only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def read_elements(self, count: int) -> Array:
        """Return the next `count` ring elements."""
        return np.frombuffer(self._cipher.update(bytes(count * RING.itemsize)), RING)


def derive_key(secret: bytes, *purpose: object) -> bytes:
    """Derive a key from `secret` with HKDF. The `repr` of `purpose` is part of the protocol."""
    return HKDF(hashes.SHA256(), KEY_BYTES, None, repr(("fedloom-private", *purpose)).encode()).derive(secret)


def derive_job_key(signing_key: bytes, job_name: str) -> X25519PrivateKey:
    """Derive an aggregator's key for one job from its PEM signing key, so that a restart recovers it."""
    secret = serialization.load_pem_private_key(signing_key, None).private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return X25519PrivateKey.from_private_bytes(derive_key(secret, "job key", job_name))


def get_public_key(key: X25519PrivateKey) -> bytes:
    """Return the 32 bytes of the public key."""
    return key.public_key().public_bytes_raw()


def derive_shared_key(key: X25519PrivateKey, peer_public_key: bytes, *purpose: object) -> bytes:
    """Derive a key that the owner of `peer_public_key` can also derive. Raise ValueError if that key is invalid."""
    return derive_key(key.exchange(X25519PublicKey.from_public_bytes(peer_public_key)), *purpose)


def is_public_key(key: bytes) -> bool:
    """Return whether `key` is a usable X25519 key. A low-order point gives every party the same secret."""
    try:
        return bool(derive_shared_key(X25519PrivateKey.generate(), key))
    except ValueError:
        return False


def get_share_indices(organisation_index: int) -> Sequence[int]:
    """Return the indices of the two shares that an organisation holds: all but its own index."""
    return (organisation_index + 1) % 3, (organisation_index + 2) % 3
