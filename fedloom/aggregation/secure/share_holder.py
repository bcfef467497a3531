"""What one organisation computes from its shares in a round. The results are deterministic."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.keys import RING, KeyStream, derive_key, derive_shared_key, get_share_indices
from fedloom.aggregation.secure.secret_sharing import SecretShares
from fedloom.aggregation.secure.transcript import PROJECTION_COUNT, SEED_BYTES
from fedloom.tensors.weights import Array

_BLOCK_SIZE = 4096


class ShareHolder:
    """One organisation's side of one round. Each method returns the content of one of `REVEAL_STEPS`."""

    def __init__(
        self,
        organisation_index: int,
        key: X25519PrivateKey,
        public_keys: Sequence[bytes],
        round_number: int,
        grouping: TensorGrouping,
    ) -> None:
        """`key` is this organisation's private key for the job; `public_keys` are those of all three."""
        self._share_indices, self._grouping = get_share_indices(organisation_index), grouping
        self._pair_keys = [
            derive_shared_key(key, public_keys[3 - organisation_index - share_index], "pair", share_index, round_number)
            for share_index in self._share_indices
        ]
        """For each share, a key that only its two holders know."""

    def derive_random_seeds(self) -> bytes:
        """Return two of the round's three random seeds. The keys determine them, so no organisation can choose one."""
        return b"".join(derive_key(pair_key, "coin")[:SEED_BYTES] for pair_key in self._pair_keys)

    def compute_projections(self, updates: Sequence[SecretShares], seed: bytes) -> bytes:
        """Return both shares of the random projections, [share, projection, client].

        A projection's entries are −1, 0 and 1, with probabilities ¼, ½ and ¼.
        """
        signs, total = KeyStream(seed), np.zeros((2, PROJECTION_COUNT, len(updates)), RING)
        for _, _, shares in self._iterate_blocks(updates):
            width = shares.shape[-1]
            bits = np.unpackbits(signs.read_elements(2 * PROJECTION_COUNT * _BLOCK_SIZE // 64).view(np.uint8)).view(
                np.int8
            )
            plus, minus = bits.reshape(2, PROJECTION_COUNT, _BLOCK_SIZE)[:, :, :width]
            total += np.einsum("pk,sik->spi", (plus - minus).astype(RING), shares)
        return total.tobytes()

    def compute_grams(self, updates: Sequence[SecretShares]) -> bytes:
        """Return this organisation's additive share of the Gram matrices, [group, client, client].

        It is three of the nine products of shares, plus a mask that the other organisations' masks cancel.
        """
        total = np.zeros((len(self._grouping.spans), len(updates), len(updates)), RING)
        for group, _, (first, second) in self._iterate_blocks(updates):
            total[group] += np.einsum("ik,jk->ij", first, first + second) + np.einsum("ik,jk->ij", second, first)
        added, subtracted = (
            KeyStream(derive_key(pair_key, "mask")).read_elements(total.size) for pair_key in self._pair_keys
        )
        return (total.reshape(-1) + added - subtracted).tobytes()

    def compute_weighted_sum(self, updates: Sequence[SecretShares], weights: Array) -> bytes:
        """Return the weighted sum of the first shares, and the hash of that of the second, which verifies a replica."""
        total, replica_hash = np.zeros(self._grouping.size, RING), hashlib.sha256()
        for group, span, shares in self._iterate_blocks(updates):
            total[span], second = np.einsum("i,sik->sk", weights[group].astype(RING), shares)
            replica_hash.update(second.tobytes())
        return b"".join((total.data, replica_hash.digest()))

    def _iterate_blocks(self, updates: Sequence[SecretShares]) -> Iterator[tuple[int, slice, Array]]:
        """Yield each block's group index, its slice of the flat update, and its shares, [share, client, value]."""
        streams = [[KeyStream(update.seeds[share_index]) for update in updates] for share_index in self._share_indices]
        for group, group_span in enumerate(self._grouping.spans):
            for start in group_span[::_BLOCK_SIZE]:
                span = slice(start, min(start + _BLOCK_SIZE, group_span.stop))
                block = np.empty((2, len(updates), span.stop - start), RING)
                for share_index, rows, share_streams in zip(self._share_indices, block, streams, strict=True):
                    for row, stream, update in zip(rows, share_streams, updates, strict=True):
                        row[:] = stream.read_elements(row.size)
                        if share_index == 0:
                            row += update.masked_values[span]
                yield group, span, block
