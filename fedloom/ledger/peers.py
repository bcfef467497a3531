"""Connections to an organisation's peers: failover, and waiting until a peer has reached a commit.

A Fabric peer updates its state database before it reports a block's commit statuses, events or height (see
`blockAPIsRWLock` in `core/ledger/kvledger`). Once a peer has reported a block, all its queries see that block.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, TypeVar
from urllib.request import getproxies_environment, proxy_bypass
from weakref import WeakSet

import grpc
from fabric_protos.common.common_pb2 import SUCCESS
from fabric_protos.common.ledger_pb2 import BlockchainInfo
from fabric_protos.gateway.gateway_pb2 import CommitStatusRequest, EvaluateRequest, SignedCommitStatusRequest
from fabric_protos.gateway.gateway_pb2_grpc import GatewayStub
from fabric_protos.peer.peer_pb2_grpc import EndorserStub

from fedloom.common.addresses import is_loopback
from fedloom.common.errors import UserError
from fedloom.common.retry import poll_until
from fedloom.ledger.errors import AccessDenied, Disagreement, LedgerError, Unavailable
from fedloom.ledger.grpc_errors import translate_error
from fedloom.ledger.profile import Profile, Role
from fedloom.ledger.signatures import Signer
from fedloom.ledger.watermark import Commit, Watermark

T = TypeVar("T")

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 100 << 20),  # Equal to a peer's send limit.
    ("grpc.max_metadata_size", 1 << 20),  # An error repeats the chaincode's message for every endorser.
    ("grpc.use_local_subchannel_pool", 1),  # A new client must not inherit another client's reconnect backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, the timeout of one connection attempt.
)
# An idle stream detects a hung peer only through pings. Fedloom's peers allow one every 5 s.
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)

_MIN_ATTEMPT_SECONDS = 0.05
"""gRPC can report a timeout slightly early. With less time left, the next peer would time out although healthy."""
_MAX_LAG_SECONDS = 2.0
"""How long a call waits for one peer to reach a commit before it tries the next peer."""
_HEIGHT_POLL_SECONDS = 0.02
_STALL_CHECK_SECONDS = 5.0
"""How long the active peer may report no new block before its height is compared with that of the other peers."""


def get_proxy_url(role: Role, address: str) -> str | None:
    """Return the URL of the HTTPS proxy, from the environment, through which `role` reaches `address`, or None.

    Only nodes use a proxy: the other roles run where the ports are open. Loopback is always direct.
    """
    host, proxy = address.rpartition(":")[0], getproxies_environment().get("https")
    if role != "node" or not proxy or is_loopback(host) or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def open_channel(profile: Profile, address: str, root: bytes, options: tuple[tuple[str, int], ...] = ()) -> Any:
    """Open a gRPC channel with mutual TLS to the server at `address`, whose certificate `root` must have issued."""
    proxy = get_proxy_url(profile.connection.role, address)
    route = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
    credentials = grpc.ssl_channel_credentials(root, profile.tls_key, profile.tls_certificate)
    return grpc.secure_channel(address, credentials, (route, *CHANNEL_OPTIONS, *options))


class Deadline:
    """A point on the monotonic clock, `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, or 0 once it has passed."""
        return max(0.0, self._end - time.monotonic())

    def limit_to(self, seconds: float) -> "Deadline":
        """Return the earlier of this deadline and the one `seconds` from now."""
        return Deadline(min(seconds, self.remaining_seconds))


class Peer:
    """The connection to one peer. `watermark` holds the highest commits that the peer has reported."""

    def __init__(self, profile: Profile, address: str, root: bytes) -> None:
        self.address = address
        self.channel = open_channel(profile, address, root, _KEEPALIVE)
        self.gateway = GatewayStub(self.channel)
        self.endorser = EndorserStub(self.channel)
        self.watermark = Watermark()

    def has_commit(self, commit: Commit) -> bool:
        """Return True if the peer is known to have the block of `commit`. This makes no call."""
        reported = self.watermark.get_commit(commit.channel)
        return reported is not None and reported.block_number >= commit.block_number


class _PeerLagError(Unavailable):
    """A peer did not reach a required commit in time."""


class PeerPool:
    """One identity's connections to its organisation's peers. One peer is active until it fails or lags."""

    def __init__(self, profile: Profile, watermark: Watermark) -> None:
        connection = profile.connection
        if not connection.peers or connection.organisation not in connection.tls_roots:
            raise UserError(f"{connection.name}'s connection.json must give its organisation's peers and TLS root.")
        self.signer = Signer(connection.organisation, profile.certificate, profile.key)
        self.watermark = watermark
        self.closed = False
        self._identity_name = connection.name
        root = connection.tls_roots[connection.organisation].encode()
        self._peers = [Peer(profile, address, root) for address in connection.peers]  # The first is active.
        self._stall_check_times: dict[str, float] = {}
        self._streams: WeakSet[Any] = WeakSet()
        self._lock = threading.Lock()

    @property
    def can_fail_over(self) -> bool:
        """Whether the profile lists more than one peer."""
        return len(self._peers) > 1

    def call_with_failover(
        self, action: Callable[[Peer], T], deadline: Deadline, transaction_id: str = "", *, after: Sequence[Commit] = ()
    ) -> T:
        """Run `action` on the first available peer that has reached every commit in `after`, the active peer first.

        An unreachable peer is tried once. While any peer merely lags, all are tried again until `deadline`.
        """
        while True:
            has_lagging_peer = False
            for peer in self._peers:
                try:
                    return self._call_peer(peer, action, deadline, transaction_id, after)
                except Disagreement:
                    raise
                except Unavailable as error:
                    failure = error
                self._fail_over(peer)
                has_lagging_peer |= isinstance(failure, _PeerLagError)
                if deadline.remaining_seconds < _MIN_ATTEMPT_SECONDS:
                    raise failure
            if not has_lagging_peer:
                raise failure

    def get_required_commits(self, *channels: str) -> list[Commit]:
        """Return the watermark's commits on `channels`, to pass as `after`."""
        return [commit for channel in channels if (commit := self.watermark.get_commit(channel))]

    def record_commit(self, peer: Peer, commit: Commit) -> None:
        """Record that `peer` has reported `commit`, and raise the client's watermark to it."""
        if not peer.has_commit(commit):
            peer.watermark.advance_to(commit)
            self._stall_check_times[commit.channel] = time.monotonic() + _STALL_CHECK_SECONDS
        self.watermark.advance_to(commit)

    def get_commit_status(self, peer: Peer, channel: str, transaction_id: str, deadline: Deadline) -> Any:
        """Wait until `peer` has the transaction in a block, and return its CommitStatusResponse."""
        request = CommitStatusRequest(
            transaction_id=transaction_id, channel_id=channel, identity=self.signer.identity
        ).SerializeToString()
        signed = SignedCommitStatusRequest(request=request, signature=self.signer.sign_message(request))
        status = peer.gateway.CommitStatus(signed, timeout=deadline.remaining_seconds)
        self.record_commit(peer, Commit(channel, status.block_number, transaction_id))
        return status

    def query_system_chaincode(
        self, peer: Peer, channel: str, chaincode: str, args: Sequence[bytes | str], deadline: Deadline
    ) -> bytes:
        """Run a system chaincode's query on `peer` itself. The Gateway could forward it to another peer."""
        _, signed = self.signer.sign_proposal(channel, chaincode, args, {})
        response = peer.endorser.ProcessProposal(signed, timeout=deadline.remaining_seconds).response
        if response.status != SUCCESS:
            raise LedgerError(f"The ledger cannot answer {args[0]!s} on channel {channel}: {response.message}")
        return bytes(response.payload)

    def get_head(self, peer: Peer, channel: str, deadline: Deadline) -> Commit:
        """Return and record the last block that `peer` has on `channel`."""
        chain_info = self.query_system_chaincode(peer, channel, "qscc", ("GetChainInfo", channel), deadline)
        head = _parse_head(channel, chain_info)
        self.record_commit(peer, head)
        return head

    def record_all_heads(self, channel: str, deadline: Deadline) -> None:
        """Raise the watermark of `channel` to the last block of every peer that answers."""
        for peer in self._peers:
            attempt = deadline.limit_to(_MAX_LAG_SECONDS)
            with suppress(Unavailable):
                self._call_peer(peer, partial(self.get_head, channel=channel, deadline=attempt), attempt)

    def detect_stalled_peer(self, channel: str, deadline: Deadline) -> None:
        """Raise the watermark to the organisation's highest block, unless `channel` has advanced recently.

        Queries go to the active peer, which would return stale state for ever if it had lost its orderers. The Gateway
        runs an Evaluate on the peer with the most blocks, so the next query then fails over. This is best effort.
        """
        if not self.can_fail_over or time.monotonic() < self._stall_check_times.get(channel, -inf):
            return
        self._stall_check_times[channel] = time.monotonic() + _STALL_CHECK_SECONDS
        transaction_id, signed = self.signer.sign_proposal(channel, "qscc", ("GetChainInfo", channel), {})
        request = EvaluateRequest(
            transaction_id=transaction_id,
            channel_id=channel,
            proposed_transaction=signed,
            target_organizations=[self.signer.organisation],
        )
        attempt = deadline.limit_to(min(_MAX_LAG_SECONDS, deadline.remaining_seconds / 2))
        with suppress(LedgerError):
            response = self.call_with_failover(
                lambda peer: peer.gateway.Evaluate(request, timeout=attempt.remaining_seconds), attempt
            )
            self.watermark.advance_to(_parse_head(channel, response.result.payload))

    def register_stream(self, peer: Peer, stream: Any) -> None:
        """Cancel `stream` once `peer` is no longer active. A hung peer would otherwise block it for ever."""
        with self._lock:
            if peer is self._peers[0]:
                self._streams.add(stream)
            else:
                stream.cancel()

    def close(self) -> None:
        """Close every connection, which ends all calls and streams."""
        self.closed = True
        for peer in self._peers:
            peer.channel.close()

    def _call_peer(
        self,
        peer: Peer,
        action: Callable[[Peer], T],
        deadline: Deadline,
        transaction_id: str = "",
        after: Sequence[Commit] = (),
    ) -> T:
        """Run `action` once `peer` has reached `after`, and translate gRPC's errors into LedgerErrors."""
        try:
            for commit in after:
                if not peer.has_commit(commit) and not self._wait_for_commit(peer, commit, deadline):
                    raise _PeerLagError(
                        f"The ledger at {peer.address} is not available (it has not reached block "
                        f"{commit.block_number} of channel {commit.channel}). Check that the network is up.",
                        transaction_id,
                    )
            return action(peer)
        except (grpc.RpcError, ValueError) as error:  # A closed gRPC channel raises ValueError.
            if self.closed:
                raise LedgerError("The ledger client has been closed.", transaction_id) from None
            if not isinstance(error, grpc.RpcError):
                raise
            raise self._translate_error(error, peer, transaction_id) from None

    def _translate_error(self, error: grpc.RpcError, peer: Peer, transaction_id: str) -> LedgerError:
        name, organisation = self._identity_name, self.signer.organisation
        ledger_error = translate_error(error, organisation, peer.address, transaction_id)
        if not isinstance(ledger_error, AccessDenied):
            return ledger_error
        return AccessDenied(
            f"The certificate of {name} is revoked, expired or invalid, or {organisation} is not a member. "
            f"Ask {organisation}'s admin, and do not run {name} until it has a valid one. {ledger_error}",
            transaction_id,
        )

    def _wait_for_commit(self, peer: Peer, commit: Commit, deadline: Deadline) -> bool:
        """Return whether `peer` reaches `commit` within `_MAX_LAG_SECONDS`. A transaction id saves the polling."""
        attempt = deadline.limit_to(_MAX_LAG_SECONDS)
        try:
            if commit.transaction_id:
                self.get_commit_status(peer, commit.channel, commit.transaction_id, attempt)
            # The status of a duplicate transaction names the block of the original, which can be too early.
            return peer.has_commit(commit) or poll_until(
                lambda: self.get_head(peer, commit.channel, attempt).block_number >= commit.block_number,
                interval_seconds=_HEIGHT_POLL_SECONDS,
                timeout_seconds=attempt.remaining_seconds,
            )
        except grpc.RpcError as error:
            # The peer's own copy of the deadline can expire first, with another status code.
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED or attempt.remaining_seconds < _MIN_ATTEMPT_SECONDS:
                return False
            raise

    def _fail_over(self, peer: Peer) -> None:
        with self._lock:
            if peer is self._peers[0] and self.can_fail_over:
                self._peers = [*self._peers[1:], peer]
                peer.watermark = Watermark()  # It may return with fewer blocks, restored from a backup.
                for stream in self._streams:
                    stream.cancel()


def _parse_head(channel: str, chain_info: bytes) -> Commit:
    return Commit(channel, BlockchainInfo.FromString(chain_info).height - 1)
