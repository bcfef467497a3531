"""A channel's chaincode events, in ledger order, across peer failures."""

import threading
from collections import deque
from dataclasses import dataclass
from math import inf
from typing import Any, Self

import grpc
from fabric_protos.gateway.gateway_pb2 import ChaincodeEventsRequest, SignedChaincodeEventsRequest

from fedloom.ledger.errors import LedgerError, Unavailable
from fedloom.ledger.peers import Deadline, Peer, PeerPool
from fedloom.ledger.profile import CHAINCODE
from fedloom.ledger.watermark import Commit

_RECONNECT_BACKOFF_SECONDS = 0.1


@dataclass(frozen=True)
class Event:
    """The chaincode event of one valid transaction. `block` is the block's number."""

    channel: str
    block: int
    transaction_id: str
    name: str
    payload: bytes

    @property
    def commit(self) -> Commit:
        """The commit of the transaction that emitted the event."""
        return Commit(self.channel, self.block, self.transaction_id)


class EventStream:
    """An iterator that yields each valid transaction's event once, until it or its client is closed.

    It reconnects for as long as the network is down. After any other LedgerError, iterating again resumes at the
    checkpoint. One thread iterates; any thread may close.
    """

    def __init__(self, peers: PeerPool, channel: str, start_block: int) -> None:
        self._peers = peers
        self._channel = channel
        self._next_block_number = start_block
        self._buffer: deque[Event] = deque()
        self._stream: Any = None
        self._connected_peer: Peer | None = None
        self._closed = threading.Event()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not (self._closed.is_set() or self._peers.closed):
            if self._buffer:
                return self._buffer.popleft()
            try:
                self._peers.call_with_failover(self._receive_block, Deadline(inf))
            except Unavailable:
                self._closed.wait(_RECONNECT_BACKOFF_SECONDS)
            except LedgerError:
                if not self._peers.closed:
                    raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the iteration, also if another thread is blocked in it."""
        self._closed.set()
        if self._stream is not None:
            self._stream.cancel()

    def _receive_block(self, peer: Peer) -> None:
        """Buffer the events of the next block that has any. A response is a whole block, so blocks are checkpoints."""
        if self._connected_peer is not peer:
            self._open_stream(peer)
        self._connected_peer = None  # Unless a response arrives, the stream has ended.
        try:
            response = next(self._stream)
        except StopIteration:
            raise Unavailable(f"The ledger at {peer.address} ended the event stream.") from None
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.CANCELLED:  # Closed, or the client has failed over.
                return
            raise
        self._connected_peer, self._next_block_number = peer, response.block_number + 1
        self._buffer.extend(
            Event(self._channel, response.block_number, event.tx_id, event.event_name, event.payload)
            for event in response.events
        )
        self._peers.record_commit(peer, self._buffer[-1].commit)

    def _open_stream(self, peer: Peer) -> None:
        if self._stream is not None:
            self._stream.cancel()
        request = ChaincodeEventsRequest(
            channel_id=self._channel,
            chaincode_id=CHAINCODE,
            identity=self._peers.signer.identity,
            start_position={"specified": {"number": self._next_block_number}},
        ).SerializeToString()
        signed = SignedChaincodeEventsRequest(request=request, signature=self._peers.signer.sign_message(request))
        self._stream = peer.gateway.ChaincodeEvents(signed)
        self._peers.register_stream(peer, self._stream)
        if self._closed.is_set():
            self._stream.cancel()
