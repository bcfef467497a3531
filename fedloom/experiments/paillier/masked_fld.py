"""Private FLD as its paper defines it (arXiv 2303.00302), with all parties in one process.

Clients encrypt their updates. The server adds the same mask to every client's values, and the key holder decrypts them
and computes the distances, which the mask preserves. From the masked values and the published average the key holder
can reconstruct every update, so this mode is for research only.
"""

import secrets
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, reduce

import numpy as np

from fedloom.aggregation import AggregationPlan, Participation, PlaintextUpdates, RoundUpdates
from fedloom.experiments.paillier.cryptosystem import BigInteger, PrivateKey, PublicKey, generate_key
from fedloom.tensors.update import QuantisedTensor, Update
from fedloom.tensors.weighted_sum import ChangeBlocks, iterate_scaled
from fedloom.tensors.weights import Array, Layout

_MAX_SHIFT = 16
"""A tensor's unit exponent is the smallest of its clients' exponents, but at most this far below the largest."""
_WEIGHT_BITS = 31
"""With values of at most 31 bits, a sum whose weights add up to at most 2^31 fits a 64-bit slot."""

get_process_key = cache(generate_key)
"""Return this process's key, which is generated on the first call."""


class EncryptedTensor:
    """The server's ciphertexts of every client's change to one tensor, in one fixed-point format."""

    def __init__(self, key: PublicKey, changes: Sequence[QuantisedTensor]) -> None:
        exponents = [change.exponent for change in changes if change.values.any()] or [0]
        self.unit_exponent, self.size = max(min(exponents), max(exponents) - _MAX_SHIFT), changes[0].values.size
        self._key = key
        self._rows = [
            key.encrypt_values(np.rint(np.ldexp(each.values.astype(np.float64), each.exponent - self.unit_exponent)))
            for each in changes
        ]

    def add_mask(self) -> list[list[BigInteger]]:
        """Return each client's ciphertexts with the same new random mask added."""
        mask = self._key.encrypt_values(np.frombuffer(secrets.token_bytes(8 * self.size), np.int64) >> 1)
        return [self._key.add_ciphertexts(row, mask) for row in self._rows]

    def compute_weighted_sum(self, weights: Mapping[int, int]) -> list[BigInteger]:
        """Return the encrypted sum with `weights`, which are keyed by position."""
        terms = (self._key.multiply_ciphertexts(self._rows[position], weight) for position, weight in weights.items())
        return reduce(self._key.add_ciphertexts, terms)


def decrypt_masked_values(key: PrivateKey, tensor: EncryptedTensor) -> Array:
    """Return what the key holder sees, [client, value]: each client's values plus the mask."""
    return np.stack([key.decrypt_values(row, tensor.size) for row in tensor.add_mask()])


class PaillierUpdates(RoundUpdates):
    """Updates that are compared and summed under Paillier encryption."""

    def __init__(
        self, layout: Layout, updates: Mapping[int, Update], participation: Participation | None = None
    ) -> None:
        super().__init__(layout, updates, participation)
        self._plaintext = PlaintextUpdates(layout, updates)

    def compute_gram_matrices(self) -> Array:
        """Return the Gram matrices of the differences from the first client, which have the updates' distances.

        Those of buffers are zero, because FLD does not score buffers.
        """
        grams = np.zeros((len(self.layout.averaged), len(self.updates), len(self.updates)))
        for gram, name in zip(grams, self.layout.parameters, strict=False):
            masked = decrypt_masked_values(get_process_key(), self._tensors[name])
            differences = (masked - masked[0]).astype(np.float64)
            gram[:] = np.ldexp(differences @ differences.T, 2 * self._tensors[name].unit_exponent)
        return grams

    def compute_squared_norms(self) -> Array:
        """Compute the norms from plaintext. The report and buffer clipping need them, and the protocol yields none."""
        return self._plaintext.compute_squared_norms()

    def compute_mean_changes(self, plan: AggregationPlan) -> dict[str, ChangeBlocks]:
        """Sum the ciphertexts with integer weights, and decrypt each sum."""
        changes: dict[str, ChangeBlocks] = {}
        for (name, tensor), clips in zip(self._tensors.items(), plan.clips, strict=True):
            needs_scaling = (clips < 1).any() or plan.total_weight >= 2**_WEIGHT_BITS
            shift = _WEIGHT_BITS - int(plan.total_weight).bit_length() if needs_scaling else 0
            weights = np.rint(np.ldexp(plan.weights * clips, shift)).astype(np.int64).tolist()
            ciphertexts = tensor.compute_weighted_sum(dict(zip(plan.accepted_positions, weights, strict=True)))
            total = get_process_key().decrypt_values(ciphertexts, tensor.size)
            changes[name] = iterate_scaled(total, tensor.unit_exponent - shift, plan.total_weight)
        return changes

    @cached_property
    def _tensors(self) -> dict[str, EncryptedTensor]:
        return {
            name: EncryptedTensor(get_process_key().public_key, [update.changes[name] for update in self.updates])
            for name in self.layout.averaged
        }
