"""The client of one organisation's store. It verifies every download against its digest."""

import io
from collections.abc import Iterator

import grpc

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.peers import open_channel
from fedloom.ledger.profile import Profile
from fedloom.ledger.store.blob_store import BlobKey, verify_stream
from fedloom.ledger.store.wire import (
    BLOCK_BYTES,
    CHUNK_BYTES,
    FLOW_CONTROL,
    KEY_HEADER,
    SERVICE,
    compute_transfer_timeout,
)
from fedloom.tensors.weights import MalformedError, compute_digest

_PING_TIMEOUT_SECONDS = 2


class StoreError(JobError):
    """A download or upload failed. A retry may succeed."""


class StoreClient:
    """A connection, with the identity of `profile`, to the store of `organisation` at `address`."""

    def __init__(self, profile: Profile, organisation: str, address: str) -> None:
        if organisation not in profile.connection.tls_roots:
            raise UserError(f"The network has no organisation {organisation!r}. Check the names of the stores.")
        root = profile.connection.tls_roots[organisation].encode()
        self._name = f"{organisation}'s store"
        self._channel = open_channel(profile, address, root, FLOW_CONTROL)

    def get_blob(self, key: BlobKey, max_bytes: int, base: bytes = b"") -> bytes:
        """Download a blob of at most `max_bytes`. Blocks that equal those of `base`, in the same namespace, are not
        sent.
        """
        (content := io.BytesIO()).writelines(self.stream_blob(key, max_bytes, base))
        return content.getvalue()

    def stream_blob(self, key: BlobKey, max_bytes: int, base: bytes = b"") -> Iterator[bytes]:
        """Yield the chunks of `get_blob`. They are verified only once the iteration ends without an error."""
        call = self._channel.unary_stream(f"/{SERVICE}/Get")
        request = compute_digest(base).encode() if base else b""
        chunks = call(request, timeout=compute_transfer_timeout(max_bytes), metadata=((KEY_HEADER, str(key)),))
        restored_chunks = (
            chunk or base[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES] for index, chunk in enumerate(chunks)
        )
        try:
            yield from verify_stream(restored_chunks, key.digest, max_bytes)
        except grpc.RpcError as error:
            raise StoreError(f"{self._name} failed: {error.details()}") from None
        except MalformedError as error:
            raise StoreError(f"{self._name} failed: {error}") from None
        finally:
            chunks.cancel()

    def put_blob(self, job_name: str, namespace: str, content: bytes) -> str:
        """Upload `content` and return its digest."""
        key = BlobKey(job_name, namespace, compute_digest(content))
        chunks = (content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES))
        call = self._channel.stream_unary(f"/{SERVICE}/Put")
        try:
            call(chunks, timeout=compute_transfer_timeout(len(content)), metadata=((KEY_HEADER, str(key)),))
        except grpc.RpcError as error:
            raise StoreError(f"{self._name} failed: {error.details()}") from None
        return key.digest

    def declare_budget(self, dataset_name: str) -> None:
        """Tell the store's aggregator that this node has a privacy budget for `dataset_name`."""
        call = self._channel.unary_unary(f"/{SERVICE}/DeclareBudget")
        try:
            call(dataset_name.encode(), timeout=compute_transfer_timeout(0))
        except grpc.RpcError as error:
            raise StoreError(f"{self._name} failed: {error.details()}") from None

    def is_reachable(self) -> bool:
        """Return True if the store responds to a ping."""
        try:
            self._channel.unary_unary(f"/{SERVICE}/Ping")(b"", timeout=_PING_TIMEOUT_SECONDS)
        except grpc.RpcError:
            return False
        return True

    def close(self) -> None:
        """Close the connection."""
        self._channel.close()
