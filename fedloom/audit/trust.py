"""The auditor's inputs from outside the bundle: the consortium's root certificates, and anchors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fedloom.common.errors import UserError
from fedloom.ledger.channel import Channel, get_subject_attributes

_MAX_FILE_BYTES = 1 << 20

RootId = tuple[str, str]
"""An organisation's name, and the SHA-256 of one of its root certificates."""


@dataclass(frozen=True)
class Anchors:
    """Block hashes that were published outside the ledger."""

    source: str
    """A description of where they were published, for messages."""
    hashes: Iterable[str]
    """Hashes of blocks of the main channel, in the order of publication."""


def read_roots(paths: Iterable[Path]) -> list[bytes]:
    """Return the root certificates in `paths`: PEM files, directories of PEM files, or network directories."""
    roots = []
    for path in paths:
        files = [*path.glob("*.pem"), *path.glob("*/ca/cert.pem")] if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} contains no root certificates. Pass a network directory or PEM files.")
        for file in sorted(files):
            roots += [root.public_bytes(serialization.Encoding.PEM) for root in _read_root_file(file)]
    return roots


def identify_roots(roots: Sequence[bytes]) -> set[RootId]:
    """Return the id of each PEM root certificate, under the organisation that its subject names.

    A root is trusted only for that organisation. Otherwise one member could register its root for the others.
    """
    return {(_get_subject_organisation(pem), _hash_certificate(pem)) for pem in roots}


def get_channel_roots(channel: Channel) -> set[RootId]:
    """Return the id of each root certificate of the channel's application and orderer organisations."""
    return {
        (name, _hash_certificate(root.pem))
        for section in (channel.organisations, channel.orderers)
        for name, roots in section.items()
        for root in roots
    }


def compute_fingerprint(root_ids: set[RootId]) -> str:
    """Return one SHA-256 digest that identifies a set of roots."""
    return sha256("".join(f"{name} {digest}\n" for name, digest in sorted(root_ids)).encode()).hexdigest()


def _get_subject_organisation(pem: bytes) -> str:
    return "".join(get_subject_attributes(x509.load_pem_x509_certificate(pem), x509.NameOID.ORGANIZATION_NAME))


def _hash_certificate(pem: bytes) -> str:
    return x509.load_pem_x509_certificate(pem).fingerprint(hashes.SHA256()).hex()


def _read_root_file(path: Path) -> list[x509.Certificate]:
    advice = "Pass each organisation's ca/cert.pem."
    if not path.is_file():
        raise UserError(f"There is no file {path}. {advice}")
    try:
        with path.open("rb") as file:
            certificates = x509.load_pem_x509_certificates(file.read(_MAX_FILE_BYTES))
    except (ValueError, x509.InvalidVersion):
        raise UserError(f"{path} is not a PEM certificate. {advice}") from None
    if any(certificate.issuer != certificate.subject for certificate in certificates):
        raise UserError(f"{path} contains a certificate that is not a root: its issuer is not its subject. {advice}")
    return certificates
