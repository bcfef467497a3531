"""The checks that a peer or an orderer makes before it acts on a request."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fabric_protos.common import common_pb2 as common
from fabric_protos.peer.chaincode_pb2 import ChaincodeInvocationSpec
from fabric_protos.peer.proposal_pb2 import ChaincodeHeaderExtension, ChaincodeProposalPayload, Proposal
from grpc import StatusCode

from fedloom.embedded.chain import Chain
from fedloom.ledger.channel import Member, identify_signer
from fedloom.ledger.grpc_errors import ACCESS_DENIED, BAD_ENVELOPE, BAD_PROPOSAL
from fedloom.ledger.signatures import compute_transaction_id

MAX_TRANSACTION_BYTES = 3 << 20
CLOCK_WINDOW_SECONDS = 15 * 60


class CallError(Exception):
    """Aborts a gRPC call with the status `code`."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class AdmittedProposal:
    """A proposal that has passed `admit_proposal`, parsed."""

    chain: Chain
    transaction_id: str
    chaincode: str
    arguments: Any
    header: Any
    public_payload: bytes
    """The proposal's payload without its transient data."""
    signed: Any


def admit_proposal(chains: Mapping[str, Chain], signed: Any) -> AdmittedProposal:
    """Check a SignedProposal's channel, header, signer, timestamp and uniqueness. Raise CallError if one fails."""
    proposal = Proposal.FromString(signed.proposal_bytes)
    header = common.Header.FromString(proposal.header)
    channel_header = common.ChannelHeader.FromString(header.channel_header)
    signature_header = common.SignatureHeader.FromString(header.signature_header)
    chain = find_chain(chains, channel_header.channel_id)
    if channel_header.type != common.ENDORSER_TRANSACTION or channel_header.tx_id != compute_transaction_id(
        signature_header
    ):
        raise CallError(StatusCode.FAILED_PRECONDITION, f"{BAD_PROPOSAL}: its type or transaction id is wrong")
    if not _is_member(chain, signature_header.creator, signed.proposal_bytes, signed.signature):
        raise CallError(StatusCode.FAILED_PRECONDITION, f"{BAD_PROPOSAL}: {ACCESS_DENIED}: channel [{chain.name}]")
    if abs(channel_header.timestamp.seconds - time.time()) > CLOCK_WINDOW_SECONDS:
        raise CallError(StatusCode.FAILED_PRECONDITION, f"{BAD_PROPOSAL}: its time is over 15 minutes from the peer's")
    if chain.database.get_transaction_status(chain.name, channel_header.tx_id):
        raise CallError(StatusCode.FAILED_PRECONDITION, f"duplicate transaction found [{channel_header.tx_id}]")
    invocation = ChaincodeProposalPayload.FromString(proposal.payload).input
    return AdmittedProposal(
        chain,
        channel_header.tx_id,
        ChaincodeHeaderExtension.FromString(channel_header.extension).chaincode_id.name,
        ChaincodeInvocationSpec.FromString(invocation).chaincode_spec.input,
        header,
        ChaincodeProposalPayload(input=invocation).SerializeToString(),
        signed,
    )


def admit_envelope(chains: Mapping[str, Chain], envelope: Any) -> tuple[Chain, int]:
    """Return an envelope's chain and HeaderType. Like an orderer, check only its size, signer and type."""
    header = common.Payload.FromString(envelope.payload).header
    channel_header = common.ChannelHeader.FromString(header.channel_header)
    chain = find_chain(chains, channel_header.channel_id)
    if envelope.ByteSize() > MAX_TRANSACTION_BYTES:
        raise CallError(StatusCode.ABORTED, f"{BAD_ENVELOPE}: it is larger than {MAX_TRANSACTION_BYTES:,} bytes")
    creator = common.SignatureHeader.FromString(header.signature_header).creator
    if not _is_member(chain, creator, envelope.payload, envelope.signature):
        raise CallError(StatusCode.ABORTED, f"{BAD_ENVELOPE}: permission denied")
    if channel_header.type not in (common.ENDORSER_TRANSACTION, common.CONFIG_UPDATE):
        raise CallError(StatusCode.ABORTED, f"{BAD_ENVELOPE}: it is neither a transaction nor a configuration update")
    return chain, channel_header.type


class ReaderSession:
    """A commit status or events request that a member has signed. It can stay open across a revocation."""

    def __init__(self, chains: Mapping[str, Chain], request: Any, signed: Any) -> None:
        self.chain = find_chain(chains, request.channel_id)
        self._identity, self._signed = request.identity, signed
        self._checked_sequence = -1
        self._member: Member | None = None
        self.require_access()

    def require_access(self) -> None:
        """Raise CallError unless the signer is still a member. The signature is verified once for each config."""
        channel, signed = self.chain.channel, self._signed
        if channel.config.sequence != self._checked_sequence:
            self._member = identify_signer(channel.organisations, self._identity, signed.request, signed.signature)
            self._checked_sequence = channel.config.sequence
        if not _may_call(self._member):
            raise CallError(StatusCode.PERMISSION_DENIED, f"{ACCESS_DENIED}: channel [{channel.name}]")


def find_chain(chains: Mapping[str, Chain], name: str) -> Chain:
    """Return the chain of the channel `name`, or raise CallError."""
    if name not in chains:
        raise CallError(StatusCode.UNAVAILABLE, f"channel '{name[:100]}' not found")
    return chains[name]


def _is_member(chain: Chain, identity: bytes, message: bytes, signature: bytes) -> bool:
    return _may_call(identify_signer(chain.channel.organisations, identity, message, signature))


def _may_call(member: Member | None) -> bool:
    return member is not None and member.unit in ("admin", "client") and datetime.now(UTC) < member.expires_at
