"""The stages of a chaincode call: a proposal is endorsed into a transaction, which is submitted into a commit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fabric_protos.common import common_pb2 as common
from fabric_protos.gateway import gateway_pb2 as gateway
from fabric_protos.peer.proposal_pb2 import ChaincodeAction
from fabric_protos.peer.proposal_response_pb2 import ProposalResponsePayload
from fabric_protos.peer.transaction_pb2 import ChaincodeActionPayload, TxValidationCode
from fabric_protos.peer.transaction_pb2 import Transaction as TransactionMessage
from tenacity import Retrying, retry_if_exception_type, wait_fixed

from fedloom.ledger.errors import Disagreement, InvalidCommit, Refused, Unavailable
from fedloom.ledger.grpc_errors import translate_response
from fedloom.ledger.peers import Deadline, Peer, PeerPool
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.watermark import Commit

DEFAULT_TIMEOUT_SECONDS = 30.0
MAX_CALL_BYTES = 2 << 20
"""The maximum total size of one call's arguments and transient data."""

_INITIAL_ATTEMPT_SECONDS = 2.0
_RESUBMIT_BACKOFF_SECONDS = 0.1


@dataclass(frozen=True)
class Transaction:
    """An endorsed and signed call. However often it is submitted, it takes effect at most once."""

    peers: PeerPool = field(repr=False)
    channel: str
    transaction_id: str
    envelope: Any = field(repr=False)
    result: bytes = field(repr=False)

    def submit(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        """Send the envelope to the orderers, without waiting for its commit."""
        deadline = Deadline(timeout)
        request = gateway.SubmitRequest(
            transaction_id=self.transaction_id, channel_id=self.channel, prepared_transaction=self.envelope
        )
        self.peers.call_with_failover(
            lambda peer: peer.gateway.Submit(request, timeout=deadline.remaining_seconds), deadline, self.transaction_id
        )

    def status(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Commit:
        """Wait until the transaction is in a block and return its commit. Raise InvalidCommit if it is not valid."""
        deadline = Deadline(timeout)
        status = self.peers.call_with_failover(
            lambda peer: self.peers.get_commit_status(peer, self.channel, self.transaction_id, deadline),
            deadline,
            self.transaction_id,
        )
        if status.result != TxValidationCode.VALID:
            raise InvalidCommit(TxValidationCode.Name(status.result), self.transaction_id)
        return Commit(self.channel, status.block_number, self.transaction_id, self.result)

    def commit(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Commit:
        """Submit the transaction and wait for its status.

        An orderer that crashes can lose the envelope, so an attempt that times out is repeated with twice the timeout.
        """
        deadline, attempt_seconds = Deadline(timeout), _INITIAL_ATTEMPT_SECONDS

        def submit_and_wait() -> Commit:
            nonlocal attempt_seconds
            attempt = deadline.limit_to(attempt_seconds)
            try:
                self.submit(attempt.remaining_seconds)
                return self.status(attempt.remaining_seconds)
            finally:
                if not attempt.remaining_seconds:
                    attempt_seconds *= 2

        try:
            return Retrying(
                retry=retry_if_exception_type(Unavailable),
                wait=wait_fixed(_RESUBMIT_BACKOFF_SECONDS),
                stop=lambda _: deadline.remaining_seconds <= _RESUBMIT_BACKOFF_SECONDS,
                reraise=True,
            )(submit_and_wait)
        except Unavailable as error:
            message = f"Transaction {self.transaction_id} is not confirmed, and may yet commit. {error}"
            raise Unavailable(message, self.transaction_id) from None


@dataclass(frozen=True)
class Proposal:
    """A signed call that no peer has run yet. It runs at or after the client's watermark and the commit `after`.

    Fabric's Gateway does not guarantee that by itself (`internal/pkg/gateway`). It picks the organisation's peer with
    the most blocks on the call's channel, which can lag on the other channel. If that peer fails it falls back to one
    with fewer blocks, and Endorse does so even after a refusal. So where the profile lists several peers, queries and
    refusals come from the active peer directly. With one listed peer, only the Gateway can reach any other.
    """

    peers: PeerPool = field(repr=False)
    channel: str
    transaction_id: str
    signed: Any = field(repr=False)
    after: Commit | None = None

    def evaluate(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> bytes:
        """Run the call as a query on a peer of the caller's organisation, and return the chaincode's response."""
        deadline = Deadline(timeout)
        request = self._fill_request(gateway.EvaluateRequest(target_organizations=[self.peers.signer.organisation]))

        def evaluate_on_peer(peer: Peer) -> bytes:
            if self.peers.can_fail_over:
                return self._simulate_on_peer(peer, deadline)
            return bytes(peer.gateway.Evaluate(request, timeout=deadline.remaining_seconds).result.payload)

        self.peers.detect_stalled_peer(self.channel, deadline)
        return self.peers.call_with_failover(
            evaluate_on_peer, deadline, self.transaction_id, after=self._get_required_commits()
        )

    def endorse(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Transaction:
        """Collect the endorsements of a majority of the organisations, and sign the resulting transaction.

        Endorsers that lag cause a Disagreement here, or a read conflict at the commit; `Client.submit` retries both.
        """
        deadline, request = Deadline(timeout), self._fill_request(gateway.EndorseRequest())
        try:
            envelope = self.peers.call_with_failover(
                lambda peer: peer.gateway.Endorse(request, timeout=deadline.remaining_seconds).prepared_transaction,
                deadline,
                self.transaction_id,
                after=self._get_required_commits(),
            )
        except (Refused, Disagreement) as error:
            if not self.peers.can_fail_over:
                raise
            self._raise_if_refused(deadline)
            if isinstance(error, Disagreement):
                raise
            raise Disagreement(f"The peers do not agree on the transaction: {error}", self.transaction_id) from None
        envelope.signature = self.peers.signer.sign_message(envelope.payload)
        return Transaction(self.peers, self.channel, self.transaction_id, envelope, _extract_result(envelope))

    def _raise_if_refused(self, deadline: Deadline) -> None:
        """Raise Refused if a peer that is known to have the required commits refuses the call."""
        self.peers.call_with_failover(
            lambda peer: self._simulate_on_peer(peer, deadline),
            deadline,
            self.transaction_id,
            after=self._get_required_commits(),
        )

    def _simulate_on_peer(self, peer: Peer, deadline: Deadline) -> bytes:
        """Run the call on `peer` itself, bypassing the Gateway, and return the chaincode's response."""
        response = peer.endorser.ProcessProposal(self.signed, timeout=deadline.remaining_seconds)
        if response.response.status != common.SUCCESS:
            raise translate_response(response, peer.address, self.transaction_id)
        return bytes(response.response.payload)

    def _get_required_commits(self) -> list[Commit]:
        # The pool's functions also read the job from the main channel, on the same peer.
        channels = (MAIN_CHANNEL, POOL_CHANNEL) if self.channel == POOL_CHANNEL else (self.channel,)
        return self.peers.get_required_commits(*channels) + ([self.after] if self.after else [])

    def _fill_request(self, request: Any) -> Any:
        request.transaction_id, request.channel_id = self.transaction_id, self.channel
        request.proposed_transaction.CopyFrom(self.signed)
        return request


def create_proposal(
    peers: PeerPool,
    channel: str,
    chaincode: str,
    args: Sequence[bytes | str],
    transient: Mapping[str, bytes],
    after: Commit | None = None,
) -> Proposal:
    """Sign a call of `chaincode`; `args` begins with the function's name. Raise Refused above `MAX_CALL_BYTES`."""
    encoded = [arg.encode() if isinstance(arg, str) else arg for arg in args]
    size = sum(map(len, [*encoded, *transient.values()]))
    if size > MAX_CALL_BYTES:
        raise Refused(f"invalid: a call to the ledger may hold {MAX_CALL_BYTES:,} bytes, and this one has {size:,}")
    transaction_id, signed = peers.signer.sign_proposal(channel, chaincode, encoded, transient)
    return Proposal(peers, channel, transaction_id, signed, after)


def _extract_result(envelope: Any) -> bytes:
    (action,) = TransactionMessage.FromString(common.Payload.FromString(envelope.payload).data).actions
    endorsed_action = ChaincodeActionPayload.FromString(action.payload).action
    response = ProposalResponsePayload.FromString(endorsed_action.proposal_response_payload)
    return bytes(ChaincodeAction.FromString(response.extension).response.payload)
