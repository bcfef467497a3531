"""Validation of a channel's config blocks, without trusting the orderer.

The new configuration must be the old one with the signed update applied. The admins of more than half of the
organisations must have signed that update, unless it changes only the groups of organisations whose admins did.
"""

from collections.abc import Set
from typing import Any

from fabric_protos.common import common_pb2 as common
from fabric_protos.common.configtx_pb2 import ConfigEnvelope, ConfigGroup, ConfigUpdate, ConfigUpdateEnvelope
from google.protobuf.message import DecodeError

from fedloom.ledger.channel import Channel, identify_signer


def is_config_block(block: Any) -> bool:
    """Return True if the block's first envelope has the header type CONFIG."""
    try:
        return bool(common.ChannelHeader.FromString(_read_payload(block).header.channel_header).type == common.CONFIG)
    except (DecodeError, IndexError):
        return False


def apply_config_block(channel: Channel, block: Any) -> Channel:
    """Return `channel` after the config block `block`. Raise ValueError with the reason if the block is invalid."""
    try:
        new_channel = Channel.from_config_block(block)
        signed = _read_signed_update(block)
        update = ConfigUpdate.FromString(signed.config_update)
        admins = find_signing_admins(channel, block)
    except DecodeError:
        raise ValueError("its configuration cannot be read") from None
    old, new = channel.config, new_channel.config
    if len(block.data.data) != 1 or {new_channel.name, update.channel_id} != {channel.name}:
        raise ValueError("its configuration is not for this channel alone")
    if new.sequence != old.sequence + 1 or _apply_write_set(old.channel_group, update.write_set) != new.channel_group:
        raise ValueError("its configuration is not what the admins signed")
    old_protected, new_protected = (_extract_protected_config(c.channel_group, admins, channel) for c in (old, new))
    if not admins or old_protected != new_protected:
        raise ValueError("the admins of a majority of the organisations did not sign its configuration")
    return new_channel


def find_signing_admins(channel: Channel, block: Any) -> set[str]:
    """Return the organisations of `channel` whose admins signed the update in `block`."""
    signed, members = _read_signed_update(block), {**channel.orderers, **channel.organisations}
    signers = (
        identify_signer(
            members,
            common.SignatureHeader.FromString(signature.signature_header).creator,
            signature.signature_header + signed.config_update,
            signature.signature,
        )
        for signature in signed.signatures
    )
    return {member.organisation for member in signers if member and member.unit == "admin"}


def _read_payload(block: Any) -> Any:
    return common.Payload.FromString(common.Envelope.FromString(block.data.data[0]).payload)


def _read_signed_update(block: Any) -> Any:
    envelope = ConfigEnvelope.FromString(_read_payload(block).data).last_update
    return ConfigUpdateEnvelope.FromString(common.Payload.FromString(envelope.payload).data)


def _apply_write_set(old: Any | None, written: Any) -> Any:
    """Return `old` with the elements whose version `written` raises. A raised group also sets its children."""
    structure: Any = written if _is_changed(old, written) else old
    group = ConfigGroup(version=structure.version, mod_policy=structure.mod_policy)
    for element_kind in ("groups", "values", "policies"):
        for name in getattr(structure, element_kind):
            old_entry, entry = (
                (getattr(old, element_kind).get(name) if old else None),
                getattr(written, element_kind).get(name),
            )
            if entry is not None and element_kind == "groups":
                entry = _apply_write_set(old_entry, entry)
            elif entry is None or not _is_changed(old_entry, entry):
                entry = old_entry
            getattr(group, element_kind)[name].CopyFrom(entry)
    return group


def _is_changed(old: Any | None, written: Any) -> bool:
    if written.version not in ((old.version, old.version + 1) if old else (0,)):
        raise ValueError("its update was made for another configuration")
    return old is None or bool(written.version != old.version)


def _extract_protected_config(root: Any, admins: Set[str], channel: Channel) -> Any:
    """Return the part of the group `root` that the organisations in `admins` may not change by themselves."""
    sections = {"Application": channel.organisations.keys(), "Orderer": channel.orderers.keys()}
    majority_sections = [section for section, members in sections.items() if 2 * len(admins & members) > len(members)]
    protected = ConfigGroup()
    if len(majority_sections) < len(sections):
        protected.CopyFrom(root)
        for section in sections:
            for name in admins & protected.groups[section].groups.keys():
                protected.groups[section].groups[name].Clear()
        for section in majority_sections:
            del protected.groups[section]
    return protected
