"""A node's side of certificate enrolment. Its private keys stay in its directory; requests and grants are public."""

import re
from pathlib import Path
from typing import ClassVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.ledger.profile import Connection
from fedloom.network.exchange import ExchangeFile, compute_fingerprint
from fedloom.network.identities import KEY_FILE_PREFIXES
from fedloom.network.pki import generate_key, read_key, to_pem

_MAX_REQUEST_LENGTH = 16 << 10
_REQUEST_PATTERN = re.compile(r"-----BEGIN CERTIFICATE REQUEST-----[^-]+-----END CERTIFICATE REQUEST-----")


class Grant(ExchangeFile):
    """An organisation's response to a certificate request: two PEM certificates, and the addresses to connect to."""

    file_description: ClassVar[str] = "grant"

    connection: Connection
    store: str
    certificate: str
    tls_certificate: str


def validate_identity_name(name: str) -> str:
    """Return `name` if it is safe as a directory name and a certificate's common name, or raise `UserError`."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise UserError(
            f"{name[:100]!r} is not a valid identity name. Use up to 64 letters, digits, '_', '.' and '-', "
            "starting with a letter or a digit."
        )
    return name


def create_request(directory: Path, name: str) -> str:
    """Return PEM PKCS #10 requests for the signing and TLS keys in `directory`, generating any key that is absent."""
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, validate_identity_name(name))])
    paths = (directory / f"{prefix}key.pem" for prefix in KEY_FILE_PREFIXES)
    keys = (read_key(path) if path.exists() else generate_key(path) for path in paths)
    return "".join(to_pem(x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256())) for key in keys)


def parse_request(text: str) -> tuple[str, list[ec.EllipticCurvePublicKey]]:
    """Verify the two requests in `text`, and return the common name and the public keys. Other fields are ignored."""
    try:
        requests = [
            x509.load_pem_x509_csr(pem.encode()) for pem in _REQUEST_PATTERN.findall(text[:_MAX_REQUEST_LENGTH])
        ]
        keys = [key for request in requests if isinstance(key := request.public_key(), ec.EllipticCurvePublicKey)]
        if [key.curve.name for key in keys] != ["secp256r1"] * len(KEY_FILE_PREFIXES) or len(keys) != len(requests):
            raise ValueError("it does not contain two P-256 keys")
        if not all(request.is_signature_valid for request in requests):
            raise ValueError("its signature is invalid")
        (name,) = requests[0].subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        return validate_identity_name(str(name.value)), keys
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise UserError(
            f"This is not a node's certificate request: {error}. Use the file that `fedloom cert request` wrote."
        ) from error


def compute_request_fingerprint(text: str) -> str:
    """Return the fingerprint of the name and the public keys in the request `text`."""
    name, keys = parse_request(text)
    return compute_fingerprint(
        repr([name, *((key.public_numbers().x, key.public_numbers().y) for key in keys)]).encode()
    )


def accept_grant(directory: Path, grant: Grant) -> None:
    """Write the certificates and connection file of `grant` into `directory`, completing or renewing the identity."""
    certificates = dict(zip(KEY_FILE_PREFIXES, (grant.certificate, grant.tls_certificate), strict=True))
    for prefix, pem in certificates.items():
        try:
            key = read_key(directory / f"{prefix}key.pem")
            if x509.load_pem_x509_certificate(pem.encode()).public_key() != key.public_key():
                raise ValueError("it is for other keys")
        except (OSError, ValueError) as error:
            raise UserError(
                f"The grant does not match {directory} ({error}). Pass the directory in which its request was created."
            ) from error
    for prefix, pem in certificates.items():
        write_atomically(directory / f"{prefix}cert.pem", pem)
    write_atomically(directory / "connection.json", grant.connection.model_dump_json(indent=2))
