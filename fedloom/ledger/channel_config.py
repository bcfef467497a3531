"""Reading and changing a channel's Config message, and computing the update between two of them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cryptography import x509
from fabric_protos.common.common_pb2 import Envelope, Payload
from fabric_protos.common.configtx_pb2 import ConfigEnvelope, ConfigSignature, ConfigUpdate
from fabric_protos.msp.msp_config_pb2 import FabricMSPConfig, MSPConfig
from fabric_protos.peer.configuration_pb2 import AnchorPeers

from fedloom.ledger.signatures import Signer

SECTIONS = ("Application", "Orderer")
"""An organisation is listed in both, with the same certificates."""

_ELEMENT_KINDS = ("values", "policies", "groups")


@dataclass(frozen=True)
class Organisation:
    """An application organisation's MSP, as PEM, and the host and port of its anchor peers."""

    name: str
    signing_root: bytes
    tls_root: bytes
    revocation_lists: tuple[bytes, ...]
    peers: tuple[tuple[str, int], ...]

    @cached_property
    def revoked_serial_numbers(self) -> frozenset[int]:
        """The revoked serial numbers. An identity's signing and TLS certificates have the same one.

        A list that Fabric accepts but that cannot be parsed here is skipped: any member can publish one.
        """
        serials: set[int] = set()
        for pem in self.revocation_lists:
            with suppress(ValueError, x509.InvalidVersion):
                serials.update(entry.serial_number for entry in x509.load_pem_x509_crl(pem))
        return frozenset(serials)


def extract_config(block: Any) -> Any:
    """Return the Config message of a config block."""
    return ConfigEnvelope.FromString(Payload.FromString(Envelope.FromString(block.data.data[0]).payload).data).config


def read_organisations(config: Any) -> dict[str, Organisation]:
    """Return the application organisations of `config`, sorted by name."""
    organisations = {}
    for name, group in sorted(config.channel_group.groups["Application"].groups.items()):
        msp = read_msp(group)
        anchors = AnchorPeers.FromString(group.values["AnchorPeers"].value if "AnchorPeers" in group.values else b"")
        peers = tuple((peer.host, peer.port) for peer in anchors.anchor_peers)
        roots = b"".join(msp.root_certs), b"".join(msp.tls_root_certs)
        organisations[name] = Organisation(name, *roots, tuple(msp.revocation_list), peers)
    return organisations


def read_msp(group: Any) -> Any:
    """Return the FabricMSPConfig of an organisation's ConfigGroup."""
    return FabricMSPConfig.FromString(MSPConfig.FromString(group.values["MSP"].value).config)


def copy_config(config: Any) -> Any:
    """Return a deep copy of a protobuf message."""
    return type(config).FromString(config.SerializeToString())


def replace_revocation_list(config: Any, organisation: str, revocation_list: bytes) -> Any:
    """Return a copy of `config` in which `organisation` has only `revocation_list`, in both sections."""
    new_config = copy_config(config)
    for group in _find_organisation_groups(new_config, organisation):
        msp = read_msp(group)
        msp.revocation_list[:] = [revocation_list]
        group.values["MSP"].value = MSPConfig(config=msp.SerializeToString()).SerializeToString()
        group.values["MSP"].version += 1
    return new_config


def compute_config_update(channel: str, old: Any, new: Any) -> bytes:
    """Return the serialised ConfigUpdate from `old` to `new`.

    Every admin computes the same bytes to sign, until an element that the update touches changes.
    """
    update = ConfigUpdate(channel_id=channel)
    _diff_groups(old.channel_group, new.channel_group, update.read_set, update.write_set)
    return bytes(update.SerializeToString(deterministic=True))


def sign_update(update: bytes, admin: Signer) -> Any:
    """Return the admin's ConfigSignature of a serialised ConfigUpdate."""
    header = admin.create_signature_header().SerializeToString()
    return ConfigSignature(signature_header=header, signature=admin.sign_message(header + update))


def _find_organisation_groups(config: Any, organisation: str) -> Iterator[Any]:
    for section in SECTIONS:
        if organisation in (groups := config.channel_group.groups[section].groups):
            yield groups[organisation]


def _diff_groups(old: Any, new: Any, read: Any, write: Any) -> None:
    """Fill the read and write sets. A group whose set of children changes gets a new version and lists them all."""
    has_new_children = any(
        set(getattr(old, element_kind)) != set(getattr(new, element_kind)) for element_kind in _ELEMENT_KINDS
    )
    read.version, write.version = old.version, old.version + has_new_children
    if has_new_children:
        write.mod_policy = new.mod_policy
    for element_kind in _ELEMENT_KINDS:
        old_elements, reads, writes = (getattr(group, element_kind) for group in (old, read, write))
        for key, element in getattr(new, element_kind).items():
            if key not in old_elements:
                writes[key].CopyFrom(element)
            elif element == old_elements[key]:
                if has_new_children:
                    reads[key].version = writes[key].version = element.version
            elif element_kind == "groups":
                _diff_groups(old_elements[key], element, reads[key], writes[key])
            else:
                writes[key].CopyFrom(element)
                writes[key].version = old_elements[key].version + 1
