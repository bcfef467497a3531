"""A channel's members, read from a config block, and the identification of a message's signer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from fabric_protos.common.common_pb2 import ChannelHeader, Envelope, Payload
from fabric_protos.msp.identities_pb2 import SerializedIdentity
from fabric_protos.orderer.configuration_pb2 import ConsensusType
from google.protobuf.message import DecodeError

from fedloom.ledger.channel_config import extract_config, read_msp
from fedloom.ledger.signatures import verify_signature

NODE_UNITS = ("admin", "client", "orderer", "peer")
"""Fabric's identity types (NodeOUs). A certificate has exactly one among its organisational units."""


class RootCertificate(NamedTuple):
    """One root certificate of an organisation's MSP."""

    pem: bytes
    revoked_serial_numbers: frozenset[int]
    """The serial numbers in the revocation lists that this root signed."""


RootCertificates = Mapping[str, tuple[RootCertificate, ...]]
"""Each organisation's signing roots."""


@dataclass(frozen=True)
class Member:
    """A verified identity. `unit` is its one entry of `NODE_UNITS`, and `name` its common name."""

    organisation: str
    unit: str
    key: ec.EllipticCurvePublicKey
    expires_at: datetime
    name: str
    units: frozenset[str]
    """All of its organisational units, which determine its role in the contract."""


@dataclass(frozen=True)
class Channel:
    """A channel's configuration: the roots of its application and orderer organisations, by MSP id."""

    name: str
    organisations: RootCertificates
    orderers: RootCertificates
    consensus: str
    """Such as "etcdraft"; "embedded" means that one operator held every key."""
    config: Any = field(repr=False, compare=False)
    """Fabric's Config message, which an update is applied to."""

    @classmethod
    def from_config_block(cls, block: Any) -> Self:
        """Read the channel from a config block. Raise ValueError if the block does not define one."""
        payload = Payload.FromString(Envelope.FromString(block.data.data[0]).payload)
        config = extract_config(block)
        groups = config.channel_group.groups
        if "Application" not in groups or "Orderer" not in groups:
            raise ValueError("it is no channel's configuration")
        return cls(
            ChannelHeader.FromString(payload.header.channel_header).channel_id,
            _read_roots(groups["Application"]),
            _read_roots(groups["Orderer"]),
            ConsensusType.FromString(groups["Orderer"].values["ConsensusType"].value).type,
            config,
        )

    @property
    def majority(self) -> int:
        """The number of organisations whose peers must endorse a transaction."""
        return len(self.organisations) // 2 + 1


def identify_signer(roots: RootCertificates, identity: bytes, message: bytes, signature: bytes) -> Member | None:
    """Return the member that signed `message`, or None unless the signature is valid and a root issued `identity`.

    The caller checks expiry if it needs to: a block must stay valid after its certificates have expired.
    """
    try:
        serialised_identity = SerializedIdentity.FromString(identity)
    except DecodeError:
        return None
    for root in roots.get(serialised_identity.mspid, ()):
        member = _load_member(serialised_identity.mspid, serialised_identity.id_bytes, root)
        if member and verify_signature(member.key, message, signature):
            return member
    return None


@lru_cache(maxsize=2048)
def _load_member(organisation: str, pem: bytes, root: RootCertificate) -> Member | None:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(root.pem))
        key = certificate.public_key()
        units = frozenset(get_subject_attributes(certificate, x509.NameOID.ORGANIZATIONAL_UNIT_NAME))
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        return None
    node_units = units.intersection(NODE_UNITS)
    if len(node_units) != 1 or certificate.serial_number in root.revoked_serial_numbers:
        return None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        return None
    name = "".join(get_subject_attributes(certificate, x509.NameOID.COMMON_NAME)[-1:])
    return Member(organisation, min(node_units), key, certificate.not_valid_after_utc, name, units)


def get_subject_attributes(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> list[str]:
    """Return the values of the attribute `oid` in the certificate's subject."""
    return [str(attribute.value) for attribute in certificate.subject.get_attributes_for_oid(oid)]


def _read_roots(section: Any) -> RootCertificates:
    roots = {}
    for name, group in section.groups.items():
        if "MSP" not in group.values or (msp := read_msp(group)).name != name:
            raise ValueError(f"the entry of {name!r:.70} does not hold that organisation's certificates")
        roots[name] = tuple(
            RootCertificate(pem, _read_revoked_serial_numbers(pem, msp.revocation_list)) for pem in msp.root_certs
        )
    return roots


def _read_revoked_serial_numbers(root: bytes, revocation_lists: Iterable[bytes]) -> frozenset[int]:
    """Return the serial numbers that `root` revoked. As in Fabric, lists by other keys and all dates are ignored."""
    key: Any = x509.load_pem_x509_certificate(root).public_key()
    signed_lists = (crl for crl in map(x509.load_pem_x509_crl, revocation_lists) if crl.is_signature_valid(key))
    return frozenset(entry.serial_number for crl in signed_lists for entry in crl)
