"""Reading blobs from the local store, with a fallback to the other organisations' stores."""

import time
from collections.abc import Iterable, Mapping

from tenacity import Retrying, retry_if_exception_type, wait_exponential

from fedloom.ledger.store.blob_store import BlobKey, BlobStore
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.tensors.weights import BytesLike

GRACE_SECONDS = 5.0
"""How long another organisation's store may fail to answer, or lag behind the ledger, before it is unreachable."""

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 0.5


class BlobFetcher:
    """A read-through cache: a blob that is missing or corrupt in `blob_store` is downloaded into it.

    The messages of its StoreErrors become rejection reasons in ballots, so they are stored on the ledger.
    """

    def __init__(self, blob_store: BlobStore, remote_stores: Mapping[str, StoreClient]) -> None:
        self.blob_store = blob_store
        self.unreachable: set[str] = set()
        """Organisations whose grace period has expired. They get no further one until their store answers again."""
        self._remote_stores = remote_stores
        self._failed_at: dict[str, float] = {}

    def fetch_bytes(self, key: BlobKey, max_bytes: int, holders: Iterable[str], retry_until: float = 0) -> bytes:
        """Return the result of `fetch_content` as bytes in memory."""
        return bytes(self.fetch_content(key, max_bytes, holders, retry_until))

    def fetch_content(self, key: BlobKey, max_bytes: int, holders: Iterable[str], retry_until: float = 0) -> BytesLike:
        """Return the blob, which may be memory-mapped, from the local store or that of an organisation in `holders`.

        Each holder is tried once, and then repeatedly until the monotonic time `retry_until`. Raise StoreError if all
        fail; with `retry_until` set, they are then marked as unreachable.
        """
        if (content := self.blob_store.read_blob(key, max_bytes)) is None:
            self._download_blob(key, max_bytes, holders, retry_until)
            if (content := self.blob_store.read_blob(key, max_bytes)) is None:
                raise StoreError("it was lost from this store as soon as it had arrived")
        return content

    def is_reachable(self, organisation: str) -> bool:
        """Probe the organisation's store. One with no known address, such as the local one, counts as reachable."""
        if organisation in self._remote_stores and not self._remote_stores[organisation].is_reachable():
            return False
        self.unreachable.discard(organisation)
        return True

    def _download_blob(self, key: BlobKey, max_bytes: int, holders: Iterable[str], retry_until: float) -> None:
        known_holders = [holder for holder in holders if holder in self._remote_stores]
        retrying = Retrying(
            retry=retry_if_exception_type(StoreError),
            wait=wait_exponential(multiplier=_INITIAL_BACKOFF_SECONDS, max=_MAX_BACKOFF_SECONDS),
            stop=lambda _: time.monotonic() > retry_until or self.unreachable.issuperset(known_holders),
            reraise=True,
        )
        try:
            retrying(self._download_from_any, key, max_bytes, known_holders)
        except StoreError:
            if retry_until:
                self.unreachable.update(known_holders)
            raise

    def _download_from_any(self, key: BlobKey, max_bytes: int, holders: list[str]) -> None:
        """Try each holder once, the most recently failed one last. Raise the last error if all fail."""
        last_error = StoreError("no store that is known here holds it")
        for holder in sorted(holders, key=lambda holder: self._failed_at.get(holder, 0)):
            if holder in self.unreachable and not self.is_reachable(holder):
                last_error = StoreError(f"{holder}'s store does not answer")
                continue
            try:
                self.blob_store.write_blob(key, self._remote_stores[holder].stream_blob(key, max_bytes))
                return
            except StoreError as error:
                last_error, self._failed_at[holder] = error, time.monotonic()
        raise last_error
