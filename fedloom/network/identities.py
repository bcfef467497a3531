"""Creates an organisation's certificate authorities, and the identities whose keys stay on its own host."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from fedloom.common.files import create_private_directory, write_atomically
from fedloom.ledger.profile import Connection, Role
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.pki import (
    LIFETIME,
    CertificateAuthority,
    build_subject,
    build_tls_extensions,
    generate_key,
    to_pem,
)
from fedloom.network.ports import HOST

KEY_FILE_PREFIXES = ("", "tls-")
"""The file name prefixes of an identity's signing and TLS credentials, issued by `ca` and `tls-ca` respectively."""
ORGANISATIONAL_UNITS: dict[Role, tuple[str, ...]] = {
    "admin": ("admin",),
    "aggregator": ("client", "aggregator"),
    "node": ("client", "node"),
}


def create_organisation_keys(organisation_directory: OrganisationDirectory) -> None:
    """Create the directory with its CAs, the operator's TLS identity, the servers' identities and the manifest."""
    path, site = organisation_directory.path, organisation_directory.site
    create_private_directory(path)

    def create_authority(name: str) -> CertificateAuthority:
        return CertificateAuthority.generate_root(path / name, build_subject(site.name, f"{site.name} {name}"))

    create_authority("ca")
    create_authority("tls-ca")
    # Every node has a certificate from tls-ca, so the chaincode and admin ports trust a separate CA.
    operator_ca = create_authority("operator-ca")
    key = generate_key(path / "operator/tls-key.pem").public_key()
    certificate = operator_ca.issue_certificate(build_subject(site.name, "operator"), key, build_tls_extensions(None))
    write_atomically(path / "operator/tls-cert.pem", to_pem(certificate))
    for server in (*site.servers, *site.get_servers("chaincode")):
        issue_identity(organisation_directory, server.name, [server.role], server.host)
    organisation_directory.write_manifest()


def create_member_identities(
    organisation_directory: OrganisationDirectory, roots: Sequence[bytes], tls_roots: Mapping[str, str]
) -> None:
    """Write the founders' signing `roots` to `roots.pem`, and enrol the organisation's aggregator and admin."""
    write_atomically(organisation_directory.path / "roots.pem", b"".join(roots))
    tls_roots = {**tls_roots, organisation_directory.name: organisation_directory.read_text("tls-ca/cert.pem")}
    enrol_identity(organisation_directory, "aggregator", "aggregator", tls_roots)
    enrol_identity(organisation_directory, "admin", "admin", tls_roots)


def enrol_identity(
    organisation_directory: OrganisationDirectory, role: Role, name: str, tls_roots: dict[str, str]
) -> None:
    """Create the identity directory `users/<name>`, which connects to the organisation's peers on loopback."""
    site, subdirectory = organisation_directory.site, f"users/{name}"
    server_host = site.host if role == "aggregator" else None
    issue_identity(organisation_directory, subdirectory, ORGANISATIONAL_UNITS[role], server_host)
    peers = tuple(f"{HOST}:{peer.port}" for peer in site.get_servers("peer"))
    connection = Connection(organisation=site.name, name=name, role=role, peers=peers, tls_roots=tls_roots)
    connection_file = organisation_directory.path / subdirectory / "connection.json"
    write_atomically(connection_file, connection.model_dump_json(indent=2))


def issue_identity(
    organisation_directory: OrganisationDirectory, subdirectory: str, units: Sequence[str], host: str | None = None
) -> None:
    """Write new keys and their certificates into `subdirectory`, whose last component becomes the common name."""
    directory = organisation_directory.path / subdirectory
    keys = [generate_key(directory / f"{prefix}key.pem").public_key() for prefix in KEY_FILE_PREFIXES]
    certificates = issue_certificate_pair(organisation_directory, directory.name, units, keys, host)
    for prefix, certificate in zip(KEY_FILE_PREFIXES, certificates, strict=True):
        write_atomically(directory / f"{prefix}cert.pem", certificate)


def issue_certificate_pair(
    organisation_directory: OrganisationDirectory,
    name: str,
    units: Sequence[str],
    keys: Sequence[EllipticCurvePublicKey],
    host: str | None = None,
    lifetime: timedelta = LIFETIME,
    serial: int | None = None,
) -> tuple[str, str]:
    """Return a PEM signing certificate for `keys[0]` and a PEM TLS certificate for `keys[1]`.

    They share `serial`, by default a random one, so revoking the first revokes both. With `host`, the second also
    serves TLS there.
    """
    subject, serial = build_subject(organisation_directory.name, name, units), serial or x509.random_serial_number()
    signing_ca = CertificateAuthority.from_directory(organisation_directory.path / "ca")
    tls_ca = CertificateAuthority.from_directory(organisation_directory.path / "tls-ca")
    return (
        to_pem(signing_ca.issue_certificate(subject, keys[0], (), serial, lifetime)),
        to_pem(tls_ca.issue_certificate(subject, keys[1], build_tls_extensions(host), serial, lifetime)),
    )
