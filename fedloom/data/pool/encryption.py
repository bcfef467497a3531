"""A pool contribution as encrypted chunks. Every organisation's peers store them, but only approvers get the key."""

import hashlib
import hmac
from collections.abc import Iterable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.tensors.weights import MalformedError

KEY_BYTES = 32
_CHUNK_BYTES = 900_000


def derive_key(secret: bytes, job_name: str, content: bytes) -> bytes:
    """Return a key specific to `content`. It is deterministic, so that a node can derive it again after a crash."""
    message = b"fedloom-share\n%b\n%b" % (job_name.encode(), hashlib.sha256(content).digest())
    return hmac.digest(secret, message, "sha256")


def encrypt_chunks(content: bytes, key: bytes, job_name: str, client_index: int) -> list[bytes]:
    """Split `content` into chunks and encrypt each with AES-GCM. The nonce is the chunk's index."""
    cipher, associated_data = AESGCM(key), _encode_associated_data(job_name, client_index)
    chunks = (content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES))
    return [cipher.encrypt(index.to_bytes(12), chunk, associated_data) for index, chunk in enumerate(chunks)]


def decrypt_chunks(chunks: Iterable[bytes], key: bytes, job_name: str, client_index: int) -> bytes:
    """Reverse `encrypt_chunks`. Raise `MalformedError` if authentication fails."""
    associated_data = _encode_associated_data(job_name, client_index)
    try:
        cipher = AESGCM(key)
        return b"".join(
            cipher.decrypt(index.to_bytes(12), chunk, associated_data) for index, chunk in enumerate(chunks)
        )
    except (InvalidTag, ValueError) as error:
        raise MalformedError(Reason(ReasonCode.UNDECRYPTABLE_CHUNKS)) from error


def _encode_associated_data(job_name: str, client_index: int) -> bytes:
    return f"{job_name}\n{client_index}".encode()
