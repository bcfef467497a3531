"""Simulation of an admitted proposal: once for a query, and twice, with a majority's signatures, for a transaction."""

from collections.abc import Sequence
from typing import Any

from fabric_protos.common.common_pb2 import BAD_REQUEST, Envelope, Payload
from fabric_protos.peer.proposal_pb2 import ChaincodeAction
from fabric_protos.peer.proposal_response_pb2 import ProposalResponsePayload, Response
from fabric_protos.peer.transaction_pb2 import ChaincodeActionPayload, Transaction
from grpc import StatusCode

from fedloom.embedded.admission import AdmittedProposal, CallError
from fedloom.embedded.chaincode import ChaincodeConnection, ChaincodeExecutionError
from fedloom.embedded.simulation import TransactionSimulator
from fedloom.ledger.grpc_errors import PAYLOAD_MISMATCH
from fedloom.ledger.profile import CHAINCODE
from fedloom.ledger.signatures import Signer
from fedloom.ledger.validation import compute_proposal_hash


async def evaluate_proposal(chaincode: ChaincodeConnection, proposal: AdmittedProposal) -> Any:
    """Run a query and return the chaincode's Response."""
    ((action, _),) = await _simulate_proposal(chaincode, proposal, run_count=1, refusal_code=StatusCode.UNKNOWN)
    return action.response


async def endorse_proposal(chaincode: ChaincodeConnection, proposal: AdmittedProposal, peers: Sequence[Signer]) -> Any:
    """Return the unsigned Envelope of the transaction, endorsed by `peers`.

    The chaincode runs twice, in place of Fabric's independent peers, which detects non-deterministic chaincode.
    """
    results = await _simulate_proposal(chaincode, proposal, run_count=2, refusal_code=StatusCode.ABORTED)
    (action, simulator), (second_action, _) = results
    for run_action, run_simulator in results:
        run_action.results = run_simulator.build_read_write_set()
    if action != second_action:
        raise CallError(StatusCode.ABORTED, PAYLOAD_MISMATCH)
    if values := simulator.get_private_values():
        proposal.chain.database.store_private(proposal.chain.name, values)
    response = ProposalResponsePayload(
        proposal_hash=compute_proposal_hash(
            proposal.header.channel_header, proposal.header.signature_header, proposal.public_payload
        ),
        extension=action.SerializeToString(),
    ).SerializeToString()
    endorsements = [
        {"endorser": peer.identity, "signature": peer.sign_message(response + peer.identity)} for peer in peers
    ]
    payload = ChaincodeActionPayload(
        chaincode_proposal_payload=proposal.public_payload,
        action={"proposal_response_payload": response, "endorsements": endorsements},
    )
    transaction = Transaction(
        actions=[{"header": proposal.header.signature_header, "payload": payload.SerializeToString()}]
    )
    return Envelope(payload=Payload(header=proposal.header, data=transaction.SerializeToString()).SerializeToString())


async def _simulate_proposal(
    chaincode: ChaincodeConnection, proposal: AdmittedProposal, run_count: int, refusal_code: StatusCode
) -> list[tuple[Any, TransactionSimulator]]:
    """Return each run's ChaincodeAction, still without a read-write set, and the simulator that holds that set."""
    if proposal.chaincode != CHAINCODE:
        raise CallError(StatusCode.FAILED_PRECONDITION, f"the only chaincode is {CHAINCODE}")
    async with proposal.chain.acquire_read_lock():
        return [await _run_chaincode(chaincode, proposal, refusal_code) for _ in range(run_count)]


async def _run_chaincode(
    chaincode: ChaincodeConnection, proposal: AdmittedProposal, refusal_code: StatusCode
) -> tuple[Any, TransactionSimulator]:
    simulator = TransactionSimulator(proposal.chain)
    try:
        completed = await chaincode.execute_transaction(
            simulator, proposal.transaction_id, proposal.arguments, proposal.signed
        )
    except ChaincodeExecutionError as error:
        raise CallError(StatusCode.ABORTED, f"error in simulation: {error}") from None
    response = Response.FromString(completed.payload)
    if response.status >= BAD_REQUEST:
        raise CallError(refusal_code, f"chaincode response {response.status}, {response.message}")
    action = ChaincodeAction(response=response, chaincode_id={"name": CHAINCODE, "version": "embedded"})
    if completed.HasField("chaincode_event"):
        event = completed.chaincode_event
        event.chaincode_id, event.tx_id = CHAINCODE, proposal.transaction_id
        action.events = event.SerializeToString()
    return action, simulator
