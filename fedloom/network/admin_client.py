"""The ledger client of an organisation's admin: system chaincode calls on chosen peers, and channel config updates."""

from collections.abc import Sequence
from typing import Any

import grpc
from fabric_protos.common import common_pb2 as common
from fabric_protos.common.configtx_pb2 import ConfigUpdateEnvelope
from fabric_protos.peer import transaction_pb2
from fabric_protos.peer.peer_pb2_grpc import EndorserStub
from fabric_protos.peer.proposal_pb2 import Proposal as ProposalMessage

from fedloom.common.retry import poll_until
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.errors import Disagreement, LedgerError, Unavailable
from fedloom.ledger.grpc_errors import translate_error
from fedloom.ledger.peers import open_channel
from fedloom.ledger.profile import Profile
from fedloom.ledger.transaction import DEFAULT_TIMEOUT_SECONDS, Proposal, Transaction, create_proposal
from fedloom.network.organisation_layout import OrganisationDirectory

_PEER_TIMEOUT_SECONDS = 10


class AdminClient(Client):
    """A `Client` with the organisation's admin identity, which can also bypass the Fabric Gateway service."""

    def __init__(self, organisation_directory: OrganisationDirectory, watermark: Watermark | None = None) -> None:
        super().__init__(Profile.load(organisation_directory.admin_identity), watermark)
        self.organisation_directory, self.signer = organisation_directory, self.peers.signer

    def build_system_proposal(self, channel: str, system_chaincode: str, function: str, *args: bytes) -> Proposal:
        """Return a signed proposal for a system chaincode. `channel` is "" for a call about the peer itself."""
        return create_proposal(self.peers, channel, system_chaincode, (function, *args), {})

    def process_proposal(self, address: str, proposal: Proposal, tls_root: bytes | None = None) -> Any:
        """Send `proposal` to the peer at `address`, and return its ProposalResponse.

        `tls_root` is required for another organisation's peer.
        """
        tls_root = tls_root or self.profile.connection.tls_roots[self.organisation_directory.name].encode()
        with open_channel(self.profile, address, tls_root) as channel:
            try:
                proposal_response = EndorserStub(channel).ProcessProposal(
                    proposal.signed, timeout=_PEER_TIMEOUT_SECONDS
                )
            except grpc.RpcError as error:
                raise translate_error(error, self.organisation_directory.name, address) from None
        if proposal_response.response.status != common.SUCCESS:
            raise LedgerError(f"The peer at {address} returned an error: {proposal_response.response.message}")
        return proposal_response

    def commit_endorsed(self, proposal: Proposal, responses: Sequence[Any]) -> None:
        """Submit `proposal` with the endorsements in `responses` to the orderers, and wait for its commit."""
        if len({response.payload for response in responses}) > 1:
            raise Disagreement("The peers' endorsements differ: some peers have not received the latest blocks.")
        message = ProposalMessage.FromString(proposal.signed.proposal_bytes)
        header = common.Header.FromString(message.header)
        endorsed_action = {
            "proposal_response_payload": responses[0].payload,
            "endorsements": [response.endorsement for response in responses],
        }
        action = transaction_pb2.ChaincodeActionPayload(
            chaincode_proposal_payload=message.payload, action=endorsed_action
        )
        actions = [{"header": header.signature_header, "payload": action.SerializeToString()}]
        content = transaction_pb2.Transaction(actions=actions).SerializeToString()
        payload = common.Payload(header=header, data=content).SerializeToString()
        envelope = common.Envelope(payload=payload, signature=self.signer.sign_message(payload))
        Transaction(self.peers, proposal.channel, proposal.transaction_id, envelope, b"").commit(_PEER_TIMEOUT_SECONDS)

    def update_channel_config(
        self, channel: str, previous_config: Any, update: bytes, signatures: Sequence[Any]
    ) -> None:
        """Submit a signed `update` of `previous_config`, and wait until the organisation's peer has a later config."""
        content = ConfigUpdateEnvelope(config_update=update, signatures=signatures)
        envelope = self.signer.create_envelope(common.CONFIG_UPDATE, channel, content)
        Transaction(self.peers, channel, "", envelope, b"").submit()

        def is_committed() -> bool:
            return bool(self.get_channel_config(channel).sequence > previous_config.sequence)

        if not poll_until(is_committed, interval_seconds=0.05, timeout_seconds=DEFAULT_TIMEOUT_SECONDS):
            raise Unavailable(f"The config update of channel {channel} was submitted, but is not in a block yet.")
