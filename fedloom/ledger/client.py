"""The client of Fabric's Gateway service, which the embedded ledger serves too."""

import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from fabric_protos.common.common_pb2 import Block
from fabric_protos.common.configtx_pb2 import Config
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from fedloom.ledger.errors import Disagreement, InvalidCommit, Unavailable
from fedloom.ledger.events import Event, EventStream
from fedloom.ledger.peers import Deadline, PeerPool
from fedloom.ledger.profile import CHAINCODE, Profile
from fedloom.ledger.transaction import DEFAULT_TIMEOUT_SECONDS, Proposal, Transaction, create_proposal
from fedloom.ledger.watermark import Commit, Watermark

__all__ = ["Client", "Commit", "Event", "EventStream", "Proposal", "Transaction", "Watermark"]

_CONFLICT_CODES = ("MVCC_READ_CONFLICT", "PHANTOM_READ_CONFLICT")
_CONFLICT_BACKOFF = wait_exponential(multiplier=0.01, max=0.5)
_PRIVATE_ENDORSEMENT_SECONDS = 6.0
"""The timeout of a private write's first endorsement: twice gossip's `dialTimeout`.

An endorser's push of private data to a peer that has just failed queues behind all other messages to that peer, and
each of those takes one `dialTimeout`. After the first, the peer counts as dead, so a second endorsement skips it.
"""


class Client:
    """One identity's connection to its organisation's peers. Threads may share it.

    Every read and endorsement happens at or after `watermark`, also after a failover. The client raises the watermark
    to each commit, event and height that it returns; pass one `Watermark` to several clients to share those. Timeouts
    are in seconds, and the errors are those of `fedloom.ledger.errors`.
    """

    def __init__(self, profile: Profile, watermark: Watermark | None = None) -> None:
        self.profile = profile
        self.watermark = watermark or Watermark()
        self.peers = PeerPool(profile, self.watermark)
        self._jitter = random.Random()  # Not the module's generator, which a job may have seeded.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every call and event stream."""
        self.peers.close()

    def propose(
        self,
        channel: str,
        function: str,
        *args: bytes | str,
        transient: Mapping[str, bytes] | None = None,
        after: Commit | None = None,
    ) -> Proposal:
        """Sign a call, to run its stages one by one at or after the commit `after`. No block holds `transient`."""
        return create_proposal(self.peers, channel, CHAINCODE, (function, *args), transient or {}, after)

    def evaluate(
        self,
        channel: str,
        function: str,
        *args: bytes | str,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        after: Commit | None = None,
    ) -> bytes:
        """Run a query at or after the commit `after`, and return the chaincode's response."""
        return self.propose(channel, function, *args, after=after).evaluate(timeout)

    def submit(
        self,
        channel: str,
        function: str,
        *args: bytes | str,
        transient: Mapping[str, bytes] | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        after: Commit | None = None,
    ) -> Commit:
        """Endorse a call at or after the commit `after`, and return its commit once it is valid in a block.

        It is endorsed again only after a failure that certainly wrote nothing: a Disagreement, a read conflict, or a
        first endorsement of `transient` data that took `_PRIVATE_ENDORSEMENT_SECONDS`.
        """
        deadline = Deadline(timeout)

        def endorse_proposal(attempt: Deadline) -> Transaction:
            proposal = self.propose(channel, function, *args, transient=transient, after=after)
            return proposal.endorse(attempt.remaining_seconds)

        def endorse_and_commit() -> Commit:
            transaction = None
            if transient:
                with suppress(Unavailable):
                    transaction = endorse_proposal(deadline.limit_to(_PRIVATE_ENDORSEMENT_SECONDS))
            return (transaction or endorse_proposal(deadline)).commit(deadline.remaining_seconds)

        def compute_backoff(state: RetryCallState) -> float:
            return _CONFLICT_BACKOFF(state) * self._jitter.uniform(0.5, 1)

        return Retrying(
            retry=retry_if_exception(_is_conflict),
            wait=compute_backoff,
            stop=lambda state: deadline.remaining_seconds <= _CONFLICT_BACKOFF(state),
            reraise=True,
        )(endorse_and_commit)

    def events(self, channel: str, start_block: int | None = None) -> EventStream:
        """Open a stream of the events from `start_block` on; by default, from the block after the current head."""
        return EventStream(self.peers, channel, self.height(channel) if start_block is None else start_block)

    def get_head(self, channel: str, timeout: float = DEFAULT_TIMEOUT_SECONDS, *, all_peers: bool = False) -> Commit:
        """Return the active peer's last block as a commit, which covers every state that this client has read.

        With `all_peers`, it also covers whatever any reachable peer of the organisation has reported to anyone.
        """
        deadline = Deadline(timeout)
        if all_peers:
            self.peers.record_all_heads(channel, deadline)
        return self.peers.call_with_failover(
            lambda peer: self.peers.get_head(peer, channel, deadline),
            deadline,
            after=self.peers.get_required_commits(channel),
        )

    def height(self, channel: str, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> int:
        """Return the number of blocks that the active peer has."""
        return self.get_head(channel, timeout).block_number + 1

    def block(self, channel: str, number: int, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Any:
        """Return block `number` as Fabric's Block message. Raise LedgerError if the active peer does not have it."""
        arguments = ("GetBlockByNumber", channel, str(number))
        return Block.FromString(self.query_system_chaincode(channel, "qscc", *arguments, timeout=timeout))

    def get_channel_config(self, channel: str, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Any:
        """Return the Config message that is in force at the active peer."""
        return Config.FromString(
            self.query_system_chaincode(channel, "cscc", "GetChannelConfig", channel, timeout=timeout)
        )

    def query_system_chaincode(
        self, channel: str, chaincode: str, function: str, *args: bytes | str, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> bytes:
        """Run a query of the system chaincode `chaincode` on the active peer, and return its response."""
        deadline = Deadline(timeout)
        return self.peers.call_with_failover(
            lambda peer: self.peers.query_system_chaincode(peer, channel, chaincode, (function, *args), deadline),
            deadline,
            after=self.peers.get_required_commits(channel),
        )


def _is_conflict(error: BaseException) -> bool:
    return isinstance(error, Disagreement) or (isinstance(error, InvalidCommit) and error.code in _CONFLICT_CODES)
