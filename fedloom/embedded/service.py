"""The gRPC services on one organisation's port: Fabric's Gateway, and the peer's Endorser for queries."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fabric_protos.common.common_pb2 import CONFIG_UPDATE, INTERNAL_SERVER_ERROR, SUCCESS
from fabric_protos.common.ledger_pb2 import BlockchainInfo
from fabric_protos.gateway import gateway_pb2 as gateway
from fabric_protos.peer.proposal_response_pb2 import ProposalResponse, Response
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from fedloom.embedded.admission import AdmittedProposal, CallError, ReaderSession, admit_envelope, admit_proposal
from fedloom.embedded.chain import Chain
from fedloom.embedded.chaincode import ChaincodeConnection
from fedloom.embedded.endorser import endorse_proposal, evaluate_proposal
from fedloom.embedded.reconfiguration import build_next_config
from fedloom.ledger.blocks import compute_block_hash
from fedloom.ledger.grpc_errors import DETAILS_TRAILER
from fedloom.ledger.signatures import Signer

_SYSTEM_CHAINCODES = ("qscc", "cscc")


class PeerService:
    """One organisation's peer. Its methods have the names of their gRPC calls.

    `peers` are the signers of all organisations' peers, this organisation's first.
    """

    def __init__(
        self, address: str, peers: Sequence[Signer], chains: Mapping[str, Chain], chaincode: ChaincodeConnection
    ) -> None:
        self._address = address
        self._peers = peers
        self._chains = chains
        self._chaincode = chaincode

    async def Evaluate(self, request: Any, context: Any) -> Any:
        """Run a query through the Gateway."""
        async with self._translate_errors(context):
            return gateway.EvaluateResponse(result=await self._run_query(request.proposed_transaction))

    async def ProcessProposal(self, signed: Any, context: Any) -> Any:
        """Run a query on the peer itself. Unlike on Fabric, nothing is endorsed and a refusal is a gRPC error."""
        async with self._translate_errors(context):
            return ProposalResponse(response=await self._run_query(signed))

    async def Endorse(self, request: Any, context: Any) -> Any:
        """Return the transaction of a proposal, endorsed by a majority of the organisations."""
        async with self._translate_errors(context):
            proposal = admit_proposal(self._chains, request.proposed_transaction)
            endorsers = self._peers[: proposal.chain.channel.majority]
            envelope = await asyncio.shield(endorse_proposal(self._chaincode, proposal, endorsers))
            return gateway.EndorseResponse(prepared_transaction=envelope)

    async def Submit(self, request: Any, context: Any) -> Any:
        """Queue a transaction for the next block, or commit a configuration update."""
        async with self._translate_errors(context):
            envelope = request.prepared_transaction
            chain, header_type = admit_envelope(self._chains, envelope)
            if header_type == CONFIG_UPDATE:
                chain.commit_config(build_next_config(chain, envelope))
            else:
                await chain.enqueue_envelope(envelope.SerializeToString())
            return gateway.SubmitResponse()

    async def CommitStatus(self, signed: Any, context: Any) -> Any:
        """Wait until a transaction is in a block, and return its block number and validation code."""
        async with self._translate_errors(context):
            request = gateway.CommitStatusRequest.FromString(signed.request)
            chain = (session := ReaderSession(self._chains, request, signed)).chain
            while not (status := chain.database.get_transaction_status(chain.name, request.transaction_id)):
                await chain.wait_for_next_block()
                session.require_access()
            return gateway.CommitStatusResponse(block_number=status[0], result=status[1])

    async def ChaincodeEvents(self, signed: Any, context: Any) -> None:
        """Stream the events of each block that has any, from a given block or the next, while access lasts."""
        async with self._translate_errors(context):
            request = gateway.ChaincodeEventsRequest.FromString(signed.request)
            chain = (session := ReaderSession(self._chains, request, signed)).chain
            position = request.start_position
            if request.after_transaction_id or position.WhichOneof("Type") not in (None, "next_commit", "specified"):
                raise CallError(StatusCode.INVALID_ARGUMENT, "events start at a given block or at the next")
            block_number = position.specified.number if position.HasField("specified") else chain.height
            while True:
                session.require_access()
                if block_number >= chain.height:
                    await chain.wait_for_next_block()
                    continue
                response = chain.database.get_events(chain.name, block_number)
                if any(event.chaincode_id == request.chaincode_id for event in response.events):
                    await context.write(response)
                block_number += 1

    async def _run_query(self, signed_proposal: Any) -> Any:
        proposal = admit_proposal(self._chains, signed_proposal)
        if proposal.chaincode in _SYSTEM_CHAINCODES:
            return _query_system_chaincode(proposal)
        # Shielded: the chaincode keeps running after a caller has cancelled, and its requests must still be answered.
        return await asyncio.shield(evaluate_proposal(self._chaincode, proposal))

    @asynccontextmanager
    async def _translate_errors(self, context: Any) -> AsyncIterator[None]:
        """Abort a failed call as Fabric does, with the peer's error message in a trailer."""
        try:
            yield
        except DecodeError as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error))
        except CallError as error:
            status = Status(code=error.code.value[0], message=str(error))
            detail = gateway.ErrorDetail(address=self._address, msp_id=self._peers[0].organisation, message=str(error))
            status.details.add().Pack(detail)
            await context.abort(error.code, str(error), ((DETAILS_TRAILER, status.SerializeToString()),))


def _query_system_chaincode(proposal: AdmittedProposal) -> Any:
    """Return the Response of the system chaincode queries that read a chain or its configuration."""
    chain = proposal.chain
    match proposal.chaincode, *proposal.arguments.args:
        case "qscc", b"GetChainInfo", _:
            result = BlockchainInfo(
                height=chain.height,
                currentBlockHash=compute_block_hash(chain.head),
                previousBlockHash=chain.head.previous_hash,
            )
        case "qscc", b"GetBlockByNumber", _, number if number.isdigit() and int(number[:20]) < chain.height:
            result = chain.database.get_block(chain.name, int(number[:20]))
        case "cscc", b"GetChannelConfig", _:
            result = chain.channel.config
        case _:
            return Response(status=INTERNAL_SERVER_ERROR, message="no such block or query")
    return Response(status=SUCCESS, payload=result.SerializeToString())
