"""The Paillier cryptosystem, with many values per ciphertext. Keys and ciphertexts are python-paillier's."""

import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import gmpy2
import numpy as np
from gmpy2 import mpz

from fedloom.tensors.weights import Array

KEY_BITS = 2048
SLOT_COUNT = 31
"""The number of signed 64-bit values in a plaintext. Their sums and multiples must also fit 64 bits."""

BigInteger = Any
"""gmpy2's `mpz`."""

_SLOT_DTYPE = np.dtype("<u8")
_SIGN_BIT = np.uint64(1 << 63)
_OFFSET = int.from_bytes(np.full(SLOT_COUNT, _SIGN_BIT, _SLOT_DTYPE).tobytes(), "little")


class PublicKey:
    """A Paillier public key with modulus `n`: encryption and the homomorphic operations."""

    def __init__(self, n: int) -> None:
        self.n, self.n_squared = mpz(n), mpz(n) ** 2

    def encrypt_values(self, values: Array) -> list[BigInteger]:
        """Encrypt 64-bit integers, `SLOT_COUNT` to a ciphertext."""
        return [
            (1 + self.n * plaintext) * self._sample_blinding_factor() % self.n_squared
            for plaintext in pack_values(values)
        ]

    def add_ciphertexts(self, first: Sequence[BigInteger], second: Sequence[BigInteger]) -> list[BigInteger]:
        """Return the encryption of the element-wise sum."""
        return [left * right % self.n_squared for left, right in zip(first, second, strict=True)]

    def multiply_ciphertexts(self, ciphertexts: Sequence[BigInteger], factor: int) -> list[BigInteger]:
        """Return the encryption of every value times `factor`."""
        return [gmpy2.powmod(ciphertext, factor, self.n_squared) for ciphertext in ciphertexts]

    def _sample_blinding_factor(self) -> BigInteger:
        """Sample an n-th power as Damgård, Jurik and Nielsen do: a fixed base to an exponent of half n's length."""
        product = mpz(1)
        for powers, digit in zip(self._powers, secrets.token_bytes(len(self._powers)), strict=True):
            product = product * powers[digit] % self.n_squared
        return product

    @cached_property
    def _powers(self) -> list[list[BigInteger]]:
        """A table of the fixed base's powers, by the exponent's byte index and byte value."""
        base, table = gmpy2.powmod(-(secrets.randbelow(int(self.n)) ** 2) % self.n, self.n, self.n_squared), []
        for _ in range(self.n.bit_length() // 16):
            powers = [mpz(1)]
            for _ in range(256):
                powers.append(powers[-1] * base % self.n_squared)
            base = powers.pop()
            table.append(powers)
        return table


class PrivateKey:
    """A Paillier private key with primes `p` and `q`. It decrypts by the Chinese remainder theorem."""

    def __init__(self, p: int, q: int) -> None:
        self.p, self.q, self.public_key = mpz(p), mpz(q), PublicKey(p * q)
        self._p_inverse, self._q_inverse = gmpy2.invert(p, q), gmpy2.invert(q, p)

    def decrypt_values(self, ciphertexts: Sequence[BigInteger], count: int) -> Array:
        """Return the first `count` values of `ciphertexts`."""
        return unpack_values(
            [self._decrypt_plaintext(ciphertext) for ciphertext in ciphertexts], int(self.public_key.n)
        )[:count]

    def _decrypt_plaintext(self, ciphertext: BigInteger) -> int:
        p, q = self.p, self.q
        residue_p = -(gmpy2.powmod(ciphertext, p - 1, p * p) // p) * self._q_inverse % p
        residue_q = -(gmpy2.powmod(ciphertext, q - 1, q * q) // q) * self._p_inverse % q
        return int(residue_p + p * ((residue_q - residue_p) * self._p_inverse % q))


def generate_key() -> PrivateKey:
    """Generate a key with p ≡ q ≡ 3 (mod 4) and gcd(p − 1, q − 1) = 2, as the short blinding exponents require."""
    p = _generate_prime()
    while gmpy2.gcd(p - 1, (q := _generate_prime()) - 1) != 2:
        pass
    return PrivateKey(p, q)


def pack_values(values: Array) -> list[int]:
    """Return Σ value × 2^(64 × slot) for each `SLOT_COUNT` values. It is negative if the last non-zero value is."""
    rows = (
        np.pad(values.astype("<i8"), (0, -len(values) % SLOT_COUNT)).view(_SLOT_DTYPE).reshape(-1, SLOT_COUNT)
        ^ _SIGN_BIT
    )
    return [int.from_bytes(row.tobytes(), "little") - _OFFSET for row in rows]


def unpack_values(plaintexts: Sequence[int], n: int) -> Array:
    """Invert `pack_values` for plaintexts modulo `n`. The result includes the padding."""
    content = b"".join(
        ((plaintext + _OFFSET) % n).to_bytes(SLOT_COUNT * _SLOT_DTYPE.itemsize, "little") for plaintext in plaintexts
    )
    values: Array = (np.frombuffer(content, _SLOT_DTYPE) ^ _SIGN_BIT).view("<i8")
    return values


def _generate_prime() -> int:
    bits = KEY_BITS // 2
    while not gmpy2.is_prime(candidate := secrets.randbits(bits) | 3 << (bits - 2) | 3, 40):
        pass
    return candidate
