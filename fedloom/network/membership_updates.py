"""Adds and removes organisations by channel config updates, which need the signatures of a majority of the admins.

The admins collect the signatures in a votes file that they pass on. Each admin computes the update from its own peer
and its own arguments, so a forged file cannot make an admin sign a different change.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from fabric_protos.common.common_pb2 import SignatureHeader
from fabric_protos.common.configtx_pb2 import ConfigSignature
from fabric_protos.orderer.configuration_pb2 import ConsensusType
from fabric_protos.orderer.etcdraft.configuration_pb2 import ConfigMetadata
from google.protobuf.message import DecodeError
from pydantic import ConfigDict, Field

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.ledger.channel import RootCertificate, identify_signer
from fedloom.ledger.channel_config import (
    SECTIONS,
    compute_config_update,
    copy_config,
    extract_config,
    read_organisations,
    sign_update,
)
from fedloom.ledger.profile import CHANNELS
from fedloom.network import exchange
from fedloom.network.admin_client import AdminClient
from fedloom.network.bundles import MAX_ORGANISATIONS, MIN_ORGANISATIONS, OrganisationBundle
from fedloom.network.fabric_release import require_fabric_binaries
from fedloom.network.genesis import generate_template_block
from fedloom.network.organisation_control import require_running
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.sites import PORTS_PER_SITE


class MembershipVotes(exchange.ExchangeFile):
    """The votes file: serialised ConfigSignature messages for one membership change, on all channels."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")
    file_description: ClassVar[str] = "votes"

    proposal: str = Field(alias="motion")
    """A description of the change: "add NAME FINGERPRINT" or "remove NAME"."""
    signatures: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class VoteCount:
    """The organisations that have signed a pending change. It is empty once the change is committed."""

    signers: tuple[str, ...] = ()
    missing_count: int = 0
    """The number of further admins who must sign. If it is 0, the change is committed."""


def vote_to_add(
    organisation_directory: OrganisationDirectory, bundle: OrganisationBundle, votes_file: Path
) -> VoteCount:
    """Sign the addition of the organisation in `bundle` into `votes_file`, and submit it if a majority has signed."""
    require_running(organisation_directory)
    if len(bundle.orderers) != 1:
        raise UserError(f"{bundle.name}'s bundle was not created by `fedloom org init`. Ask for one that was.")
    new_member_config = extract_config(
        generate_template_block([bundle], is_local=False, binaries=require_fabric_binaries())
    )

    def add_organisation(config: Any) -> None:
        organisations = read_organisations(config)
        for member in organisations.values():
            if member.signing_root == bundle.root.encode():
                return
            if member.name.lower() == bundle.name.lower():
                raise UserError(f"{member.name} is already a member's name. The new member needs another name.")
            if any(host == bundle.host and abs(port - bundle.port) < PORTS_PER_SITE for host, port in member.peers[:1]):
                raise UserError(f"{member.name} has that address already. The new member needs another host or port.")
        if len(organisations) >= MAX_ORGANISATIONS:
            raise UserError(f"A consortium has at most {MAX_ORGANISATIONS} organisations. Remove one first.")
        for section in SECTIONS:
            group = new_member_config.channel_group.groups[section].groups[bundle.name]
            config.channel_group.groups[section].groups[bundle.name].CopyFrom(group)
        _set_consenters(
            config, [*_get_raft_metadata(config).consenters, *_get_raft_metadata(new_member_config).consenters]
        )

    return _sign_and_submit(
        organisation_directory, f"add {bundle.name} {bundle.fingerprint}", add_organisation, votes_file
    )


def vote_to_remove(organisation_directory: OrganisationDirectory, name: str, votes_file: Path) -> VoteCount:
    """Sign the removal of the organisation `name` into `votes_file`, and submit it if a majority has signed."""
    require_running(organisation_directory)

    def remove_organisation(config: Any) -> None:
        if name not in (organisations := read_organisations(config)):
            return
        if len(organisations) <= MIN_ORGANISATIONS:
            raise UserError(
                f"A consortium needs {MIN_ORGANISATIONS} organisations. Add another before you remove {name}."
            )
        tls_root = x509.load_pem_x509_certificate(organisations[name].tls_root)
        for section in SECTIONS:
            del config.channel_group.groups[section].groups[name]
        consenters = _get_raft_metadata(config).consenters
        _set_consenters(config, [entry for entry in consenters if not _is_issued_by(tls_root, entry.server_tls_cert)])

    with AdminClient(organisation_directory) as admin:
        if not votes_file.exists() and not any(
            name in read_organisations(admin.get_channel_config(channel)) for channel in CHANNELS
        ):
            raise UserError(f"There is no member {name!r}. `fedloom org status` lists the members.")
    return _sign_and_submit(organisation_directory, f"remove {name}", remove_organisation, votes_file)


def _sign_and_submit(
    organisation_directory: OrganisationDirectory, proposal: str, apply_change: Callable[[Any], None], votes_file: Path
) -> VoteCount:
    """Sign the update for each channel whose config `apply_change` modifies, and submit once a majority has signed."""
    votes = (
        exchange.read_model(MembershipVotes, votes_file) if votes_file.exists() else MembershipVotes(proposal=proposal)
    )
    if votes.proposal != proposal:
        raise UserError(
            f"{votes_file} has votes for {votes.proposal!r:.200}, not for {proposal!r}. "
            "Check the arguments, or pass a new file."
        )
    vote_count, stored_signatures, pending_updates = VoteCount(), [], []
    with AdminClient(organisation_directory) as admin:
        for channel in CHANNELS:
            config = admin.get_channel_config(channel)
            apply_change(new_config := copy_config(config))
            if new_config == config:
                continue
            update = compute_config_update(channel, config, new_config)
            signatures = _filter_valid_signatures(votes, config, update)
            signatures[organisation_directory.name] = sign_update(update, admin.signer)
            stored_signatures += [signature.SerializeToString() for signature in signatures.values()]
            if (missing_count := len(read_organisations(config)) // 2 + 1 - len(signatures)) > 0:
                vote_count = VoteCount(tuple(sorted(signatures)), missing_count)
            pending_updates.append((channel, config, update, list(signatures.values())))
        write_atomically(
            votes_file,
            MembershipVotes(proposal=proposal, signatures=tuple(stored_signatures)).model_dump_json(indent=2),
        )
        if not vote_count.missing_count:
            for arguments in pending_updates:
                admin.update_channel_config(*arguments)
    return vote_count


def _filter_valid_signatures(votes: MembershipVotes, config: Any, update: bytes) -> dict[str, Any]:
    """Return the admins' valid signatures of `update`, by organisation. Those of an outdated update are dropped."""
    roots = {
        name: (RootCertificate(organisation.signing_root, organisation.revoked_serial_numbers),)
        for name, organisation in read_organisations(config).items()
    }
    valid_signatures = {}
    for content in votes.signatures:
        with suppress(DecodeError):
            signature = ConfigSignature.FromString(content)
            creator = SignatureHeader.FromString(signature.signature_header).creator
            member = identify_signer(roots, creator, signature.signature_header + update, signature.signature)
            if member and member.unit == "admin":
                valid_signatures[member.organisation] = signature
    return valid_signatures


def _is_issued_by(root: x509.Certificate, pem: bytes) -> bool:
    with suppress(ValueError, InvalidSignature):
        x509.load_pem_x509_certificate(pem).verify_directly_issued_by(root)
        return True
    return False


def _get_raft_metadata(config: Any) -> Any:
    return ConfigMetadata.FromString(ConsensusType.FromString(_get_consensus_value(config).value).metadata)


def _set_consenters(config: Any, consenters: list[Any]) -> None:
    consensus = ConsensusType.FromString(_get_consensus_value(config).value)
    metadata = ConfigMetadata(consenters=consenters, options=_get_raft_metadata(config).options)
    consensus.metadata = metadata.SerializeToString()
    _get_consensus_value(config).value = consensus.SerializeToString()


def _get_consensus_value(config: Any) -> Any:
    return config.channel_group.groups["Orderer"].values["ConsensusType"]
