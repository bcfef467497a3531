"""Fabric's chaincode lifecycle: approving and committing the chaincode definition on a channel.

A definition holds the version and, on the pool channel, the members of the private data collection. It can be committed
once a majority has approved it, and a peer runs it only once its own organisation has. Founding, upgrading and
following a membership change are the same idempotent step, `approve_and_commit`.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from fabric_protos.common.policies_pb2 import SignaturePolicyEnvelope
from fabric_protos.msp.msp_principal_pb2 import MSPRole
from fabric_protos.peer.collection_pb2 import CollectionConfigPackage
from fabric_protos.peer.lifecycle import lifecycle_pb2 as lifecycle

from fedloom.common.errors import JobError
from fedloom.ledger.channel_config import Organisation, read_organisations
from fedloom.ledger.errors import LedgerError, Unavailable
from fedloom.ledger.profile import CHAINCODE, CHANNELS, POOL_CHANNEL, POOL_COLLECTION
from fedloom.network import chaincode_packages, channels
from fedloom.network.admin_client import AdminClient
from fedloom.network.ports import is_listening

_LIFECYCLE_CHAINCODE = "_lifecycle"
_DEFINITION_FIELDS = ("sequence", "version", "collections")

Definition = dict[str, Any]
"""The `_DEFINITION_FIELDS` of a chaincode definition, as keyword arguments for the lifecycle messages."""


class NoMajorityError(JobError):
    """A majority has not yet approved this organisation's next definition. The committed one still works."""


def get_committed_definition(admin: AdminClient, channel: str) -> Definition | None:
    """Return the definition that is committed on `channel`, or None if there is none."""
    arguments = lifecycle.QueryChaincodeDefinitionArgs(name=CHAINCODE)
    result = _query_lifecycle(admin, channel, "QueryChaincodeDefinition", arguments, not_found_message="is not defined")
    return _extract_definition(result) if result else None


def get_committed_versions(admin: AdminClient) -> set[str]:
    """Return the chaincode versions that are committed on any channel: two in the middle of an upgrade."""
    definitions = (get_committed_definition(admin, channel) for channel in CHANNELS)
    return {definition["version"] for definition in definitions if definition}


def set_desired_version(admin: AdminClient, binary: Path) -> None:
    """Stage `binary` as the version that the organisation approves from now on. The caller must start its process."""
    chaincode_packages.stage_binary(admin.organisation_directory, binary, get_committed_versions(admin))


def approve_definition(admin: AdminClient, channel: str) -> Definition | None:
    """Approve the committed definition. If the desired one differs, approve that too and return it."""
    committed = get_committed_definition(admin, channel)
    # Read in this order: a concurrent `stage_binary` writes the package before the desired version.
    version = chaincode_packages.read_desired_version(admin.organisation_directory)
    packages = chaincode_packages.load_staged_packages(admin.organisation_directory)
    collections = _build_collection_config(channel, read_organisations(admin.get_channel_config(channel)))
    if committed and committed["version"] not in packages:
        raise JobError(
            f"A majority runs chaincode {committed['version']}, which this organisation does not have. "
            "Install the Fedloom release that the others run, then run `fedloom consortium upgrade`."
        )
    if committed and committed["collections"] != collections:
        # Update the collection's members first: all organisations agree on those, but may disagree on an upgrade.
        version = committed["version"]
    elif committed:
        _submit_approval(admin, channel, committed, packages[committed["version"]])
        if committed["version"] == version:
            return None
    next_definition = {
        "sequence": committed["sequence"] + 1 if committed else 1,
        "version": version,
        "collections": collections,
    }
    _submit_approval(admin, channel, next_definition, packages[version])
    return next_definition


def approve_and_commit(admin: AdminClient, channel: str) -> None:
    """Approve the desired definition and commit it, or raise `NoMajorityError`. It is idempotent."""
    if next_definition := approve_definition(admin, channel):
        _commit_definition(admin, channel, next_definition)


def _commit_definition(admin: AdminClient, channel: str, definition: Definition) -> None:
    organisations = read_organisations(admin.get_channel_config(channel))
    arguments = lifecycle.CheckCommitReadinessArgs(name=CHAINCODE, **definition)
    approvals = _query_lifecycle(admin, channel, "CheckCommitReadiness", arguments).approvals
    approvers = [organisation for name, organisation in organisations.items() if approvals.get(name)]
    if 2 * len(approvers) <= len(organisations):
        missing_names = ", ".join(name for name in organisations if not approvals.get(name))
        raise NoMajorityError(f"Chaincode {definition['version']} lacks a majority. Not approved by: {missing_names}.")
    content = lifecycle.CommitChaincodeDefinitionArgs(name=CHAINCODE, **definition).SerializeToString()
    proposal = admin.build_system_proposal(channel, _LIFECYCLE_CHAINCODE, "CommitChaincodeDefinition", content)
    responses = [
        response for organisation in approvers if (response := _request_endorsement(admin, organisation, proposal))
    ]
    if 2 * len(responses) <= len(organisations):
        raise Unavailable(f"Too few organisations' peers respond to commit chaincode {definition['version']}.")
    admin.commit_endorsed(proposal, responses)


def _request_endorsement(admin: AdminClient, organisation: Organisation, proposal: Any) -> Any:
    """Return the ProposalResponse of the first peer of `organisation` that endorses, or None."""
    for host, port in organisation.peers:
        with suppress(LedgerError):
            return admin.process_proposal(f"{host}:{port}", proposal, organisation.tls_root)
    return None


def _submit_approval(
    admin: AdminClient, channel: str, definition: Definition, package: chaincode_packages.ChaincodePackage
) -> None:
    query = lifecycle.QueryApprovedChaincodeDefinitionArgs(name=CHAINCODE, sequence=definition["sequence"])
    approved = _query_lifecycle(
        admin, channel, "QueryApprovedChaincodeDefinition", query, not_found_message="could not fetch approved"
    )
    if approved and (_extract_definition(approved), approved.source.local_package.package_id) == (
        definition,
        package.id,
    ):
        return
    if not is_listening(package.server.port):
        raise Unavailable(f"{package.server.path} is not running yet.")
    channels.install_chaincode_packages(admin)
    source = {"local_package": {"package_id": package.id}}
    arguments = lifecycle.ApproveChaincodeDefinitionForMyOrgArgs(name=CHAINCODE, source=source, **definition)
    proposal = admin.build_system_proposal(
        channel, _LIFECYCLE_CHAINCODE, "ApproveChaincodeDefinitionForMyOrg", arguments.SerializeToString()
    )
    # An approval is private data. All the organisation's peers endorse it, so that none has to wait for gossip.
    admin.commit_endorsed(proposal, [admin.process_proposal(peer, proposal) for peer in admin.profile.connection.peers])


def _query_lifecycle(
    admin: AdminClient, channel: str, function: str, arguments: Any, not_found_message: str | None = None
) -> Any:
    """Return the parsed result of `function`, or None if the peer's error contains `not_found_message`."""
    try:
        response = admin.query_system_chaincode(channel, _LIFECYCLE_CHAINCODE, function, arguments.SerializeToString())
    except LedgerError as error:
        if not_found_message and not_found_message in str(error):
            return None
        raise
    return getattr(lifecycle, f"{function}Result").FromString(response)


def _extract_definition(message: Any) -> Definition:
    return {field: getattr(message, field) for field in _DEFINITION_FIELDS}


def _build_collection_config(channel: str, organisations: Collection[str]) -> Any:
    if channel != POOL_CHANNEL:
        return CollectionConfigPackage()
    any_member_policy = SignaturePolicyEnvelope(
        rule={"n_out_of": {"n": 1, "rules": [{"signed_by": index} for index in range(len(organisations))]}},
        identities=[{"principal": MSPRole(msp_identifier=name).SerializeToString()} for name in organisations],
    )
    # required_peer_count stays 0: Fabric would require the acknowledgement of a random peer, and fail the write if that
    # peer is down. The endorsers of a majority hold the data in any case, and push it to every other peer.
    collection = {
        "name": POOL_COLLECTION,
        "member_orgs_policy": {"signature_policy": any_member_policy},
        "maximum_peer_count": 2 * len(organisations) - 1,
        "member_only_read": True,
        "member_only_write": True,
    }
    return CollectionConfigPackage(config=[{"static_collection_config": collection}])
