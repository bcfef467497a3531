"""P-256 keys and X.509 certificates, and the certificate authorities that issue them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedloom.common.files import write_atomically
from fedloom.network.ports import HOST

LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


def build_subject(organisation: str, name: str, units: Sequence[str] = ()) -> x509.Name:
    """Return the distinguished name with O=`organisation`, one OU for each of `units`, and CN=`name`."""
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, organisation),
            *(x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit) for unit in units),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def generate_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Generate a private key, and write it unencrypted to `path`, readable only by its owner."""
    key = ec.generate_private_key(ec.SECP256R1())
    content = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(path, content)
    return key


def to_pem(item: x509.Certificate | x509.CertificateSigningRequest | x509.CertificateRevocationList) -> str:
    """Return the PEM encoding of `item`."""
    return item.public_bytes(_PEM).decode()


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read a private key that `generate_key` wrote."""
    key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def build_tls_extensions(host: str | None) -> list[x509.ExtensionType]:
    """Return the extensions for a TLS client that is also a server at `host` and on loopback, unless `host` is None."""
    if host is None:
        return [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])]
    return [
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
        x509.SubjectAlternativeName(map(_build_alternative_name, dict.fromkeys([host, "localhost", HOST]))),
    ]


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


@dataclass(frozen=True)
class CertificateAuthority:
    """A self-signed root CA, stored as `key.pem` and `cert.pem` in one directory."""

    name: x509.Name
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def generate_root(cls, directory: Path, name: x509.Name) -> Self:
        """Generate a CA with the subject `name`, and write it to `directory`."""
        authority = cls(name, generate_key(directory / "key.pem"))
        write_atomically(directory / "cert.pem", to_pem(authority.issue_certificate(name, authority.key.public_key())))
        return authority

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the CA in `directory`."""
        return cls(
            x509.load_pem_x509_certificate((directory / "cert.pem").read_bytes()).subject,
            read_key(directory / "key.pem"),
        )

    def issue_certificate(
        self,
        name: x509.Name,
        key: ec.EllipticCurvePublicKey,
        extensions: Sequence[x509.ExtensionType] = (),
        serial: int | None = None,
        lifetime: timedelta = LIFETIME,
    ) -> x509.Certificate:
        """Return a certificate for `key` with the subject `name`. It is a CA certificate only for the CA's own key."""
        is_root, now = key == self.key.public_key(), datetime.now(UTC)
        key_usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_root,
            crl_sign=is_root,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(self.name)
            .public_key(key)
            .serial_number(serial or x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + lifetime)
            .add_extension(x509.BasicConstraints(ca=is_root, path_length=None), critical=True)
            .add_extension(key_usage, critical=True)
        )
        for extension in (x509.SubjectKeyIdentifier.from_public_key(key), self._key_identifier, *extensions):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self.key, hashes.SHA256())

    def build_revocation_list(self, serials: Iterable[int]) -> bytes:
        """Return a signed PEM certificate revocation list of `serials`."""
        now = datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder().issuer_name(self.name)
        builder = (
            builder.last_update(now).next_update(now + LIFETIME).add_extension(self._key_identifier, critical=False)
        )
        for serial in sorted(serials):
            builder = builder.add_revoked_certificate(x509.RevokedCertificateBuilder(serial, now).build())
        return to_pem(builder.sign(self.key, hashes.SHA256())).encode()

    @property
    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
