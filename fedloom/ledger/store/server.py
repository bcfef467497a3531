"""The gRPC server of an organisation's blob store, with authentication and an access policy."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.oid import NameOID

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.channel import get_subject_attributes
from fedloom.ledger.channel_config import Organisation
from fedloom.ledger.profile import Profile, Role
from fedloom.ledger.store.blob_store import BlobKey, BlobStore, verify_stream
from fedloom.ledger.store.wire import BLOCK_BYTES, CHUNK_BYTES, FLOW_CONTROL, KEY_HEADER, SERVICE
from fedloom.tensors.weights import MalformedError

_REVOCATION_CHECK_SECONDS = 1
_ROLES: dict[frozenset[str], Role] = {
    frozenset({"admin"}): "admin",
    frozenset({"client", "aggregator"}): "aggregator",
    frozenset({"client", "node"}): "node",
}


@dataclass(frozen=True)
class Caller:
    """An authenticated caller. `name` is its certificate's common name."""

    organisation: str
    role: Role
    name: str


class AccessPolicy(Protocol):
    """Decides which caller may read or write which blob."""

    def authorise_read(self, caller: Caller, key: BlobKey) -> Path | None:
        """Return the blob's path, or None if the store lacks it. Raise PermissionError to deny the read."""

    def authorise_write(self, caller: Caller, key: BlobKey) -> int:
        """Return the maximum size in bytes of the upload. Raise PermissionError to deny it."""

    def record_budget(self, caller: Caller, dataset_name: str) -> None:
        """Record that `caller` has a privacy budget for `dataset_name`. Raise PermissionError to deny it."""


@contextmanager
def serve_store(
    address: str, profile: Profile, blob_store: BlobStore, policy: AccessPolicy, members: Mapping[str, Organisation]
) -> Iterator[None]:
    """Serve `blob_store` at `address` until the context ends.

    `members` may change meanwhile: each connection, each call and each chunk is authenticated against its current
    value. A revocation leaves the TLS configuration as it is.
    """
    service = _StoreService(members, blob_store, policy)
    handlers: dict[str, Any] = {
        "Get": grpc.unary_stream_rpc_method_handler(service.get_blob),
        "Put": grpc.stream_unary_rpc_method_handler(service.put_blob),
        "DeclareBudget": grpc.unary_unary_rpc_method_handler(service.declare_budget, bytes.decode),
        "Ping": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
    }
    handler = grpc.method_handlers_generic_handler(SERVICE, handlers)
    server = grpc.server(ThreadPoolExecutor(64), [handler], options=[("grpc.so_reuseport", 0), *FLOW_CONTROL])
    try:
        server.add_secure_port(address, _create_credentials(profile, members))
    except RuntimeError as error:
        raise UserError(
            f"The store cannot listen on {address}. Stop what uses that port, or choose another."
        ) from error
    server.start()
    stopped = threading.Event()
    threading.Thread(target=service.cancel_revoked_transfers, args=(stopped,), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        server.stop(0)


def _create_credentials(profile: Profile, members: Mapping[str, Organisation]) -> grpc.ServerCredentials:
    """Return server credentials that trust the current TLS roots of `members`."""
    own_root = profile.connection.tls_roots[profile.connection.organisation].encode()
    loaded_roots, lock = b"", threading.Lock()

    def build_config_if_changed() -> Any:
        """Return a new certificate configuration, or None if the roots are unchanged.

        gRPC calls this for every connection, and replaces its TLS context with each configuration that it gets.
        Replacing it during a concurrent handshake can corrupt the heap (grpcio 1.86.1), so that must stay rare.
        """
        nonlocal loaded_roots
        with lock:
            roots = b"\n".join(organisation.tls_root for organisation in members.values()) or own_root
            if roots == loaded_roots:
                return None
            loaded_roots = roots
        return grpc.ssl_server_certificate_configuration([(profile.tls_key, profile.tls_certificate)], roots)

    return grpc.dynamic_ssl_server_credentials(
        build_config_if_changed(), build_config_if_changed, require_client_authentication=True
    )


@dataclass(frozen=True, eq=False)
class _Transfer:
    """A call in progress, whose caller has the TLS certificate `certificate`."""

    caller: Caller
    certificate: x509.Certificate
    context: grpc.ServicerContext


class _StoreService:
    def __init__(self, members: Mapping[str, Organisation], blob_store: BlobStore, policy: AccessPolicy) -> None:
        self._members, self._blob_store, self._policy = members, blob_store, policy
        self._transfers: set[_Transfer] = set()

    def get_blob(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with _translate_errors(context):
            transfer, key = self._open_transfer(context), _read_blob_key(context)
            if path := self._policy.authorise_read(transfer.caller, key):
                base_key = replace(key, digest=request.decode("latin-1")) if request else None
                base = base_key and self._policy.authorise_read(transfer.caller, base_key)
                with path.open("rb") as file:
                    chunks = iter(lambda: file.read(BLOCK_BYTES if base else CHUNK_BYTES), b"")
                    yield from self._guard_chunks(transfer, _omit_unchanged_blocks(chunks, base) if base else chunks)
                return
        context.abort(grpc.StatusCode.NOT_FOUND, "it does not hold the file")

    def put_blob(self, chunks: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        with _translate_errors(context):
            key, transfer = _read_blob_key(context), self._open_transfer(context)
            max_bytes = self._policy.authorise_write(transfer.caller, key)
            self._blob_store.write_blob(key, verify_stream(self._guard_chunks(transfer, chunks), key.digest, max_bytes))
        return b""

    def declare_budget(self, dataset_name: str, context: grpc.ServicerContext) -> bytes:
        with _translate_errors(context):
            self._policy.record_budget(self._open_transfer(context).caller, dataset_name)
        return b""

    def cancel_revoked_transfers(self, stopped: threading.Event) -> None:
        """Cancel revoked callers' transfers until `stopped`. One that its caller stalls reaches no further chunk."""
        while not stopped.wait(_REVOCATION_CHECK_SECONDS):
            for transfer in self._transfers.copy():
                try:
                    self._require_access(transfer)
                except PermissionError:
                    transfer.context.cancel()

    def _open_transfer(self, context: grpc.ServicerContext) -> _Transfer:
        certificate = x509.load_pem_x509_certificate(_get_peer_certificate(context))
        self._require_access(transfer := _Transfer(self._identify_caller(certificate), certificate, context))
        self._transfers.add(transfer)
        if not context.add_callback(partial(self._transfers.discard, transfer)):  # The call has already ended.
            self._transfers.discard(transfer)
        return transfer

    def _guard_chunks(self, transfer: _Transfer, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._require_access(transfer)
            yield chunk
        self._require_access(transfer)

    def _require_access(self, transfer: _Transfer) -> None:
        name = transfer.caller.organisation
        if not (organisation := self._members.get(name)):
            raise PermissionError(f"{name} is not a member")
        if transfer.certificate.serial_number in organisation.revoked_serial_numbers:
            raise PermissionError(f"{name} has revoked the certificate")
        if transfer.certificate.not_valid_after_utc < datetime.now(UTC):  # It can expire after the handshake.
            raise PermissionError("the certificate has expired")

    def _identify_caller(self, certificate: x509.Certificate) -> Caller:
        """Return the caller. The root that issued the certificate determines the organisation, not the subject."""
        units, names = (
            get_subject_attributes(certificate, oid) for oid in (NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.COMMON_NAME)
        )
        if (role := _ROLES.get(frozenset(units))) and len(names) == 1:
            for organisation in self._members.values():
                with suppress(ValueError, TypeError, InvalidSignature):
                    certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(organisation.tls_root))
                    return Caller(organisation.name, role, names[0])
        raise PermissionError("the certificate is not that of an organisation's admin, aggregator or node")


def _omit_unchanged_blocks(blocks: Iterator[bytes], base: Path) -> Iterator[bytes]:
    with base.open("rb") as file:
        for block in blocks:
            yield b"" if block == file.read(BLOCK_BYTES) else block


def _get_peer_certificate(context: Any) -> bytes:
    return bytes(context.auth_context()["x509_pem_cert"][0])


def _read_blob_key(context: grpc.ServicerContext) -> BlobKey:
    job_name, _, remainder = str(dict(context.invocation_metadata()).get(KEY_HEADER)).partition("/")
    namespace, _, digest = remainder.partition("/")
    return BlobKey(job_name, namespace, digest)


@contextmanager
def _translate_errors(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
    except MalformedError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except OSError as error:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"its disk failed: {error.strerror}")
    except (JobError, UserError) as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
