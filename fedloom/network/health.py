"""Readiness checks: whether a ledger can endorse and order transactions."""

from collections.abc import Sequence
from contextlib import suppress

import grpc
from fabric_protos.common import common_pb2 as common
from fabric_protos.gateway import gateway_pb2 as gateway
from fabric_protos.orderer.ab_pb2 import SeekInfo
from fabric_protos.orderer.ab_pb2_grpc import AtomicBroadcastStub

from fedloom.ledger.client import Client
from fedloom.ledger.errors import Refused, Unavailable
from fedloom.ledger.peers import Deadline, open_channel
from fedloom.ledger.profile import CHANNELS, MAIN_CHANNEL, POOL_CHANNEL
from fedloom.network.admin_client import AdminClient
from fedloom.network.ports import HOST

# A refusal, for example because the job does not exist, also proves that the chaincode is running.
_PROBE_QUERIES = {MAIN_CHANNEL: ("Jobs", '{"bookmark":"","limit":1}'), POOL_CHANNEL: ("Pool", '{"job":"none"}')}
_TIMEOUT_SECONDS = 10


def require_chaincode(client: Client, organisations: Sequence[str] = ()) -> None:
    """Raise `LedgerError` unless all `organisations` (by default, a majority) endorse a query on both channels."""
    for channel in CHANNELS:
        _endorse_probe_query(client, channel, organisations)


def require_raft_leaders(admin: AdminClient) -> None:
    """Raise `Unavailable` unless the organisation's first orderer knows a Raft leader for both channels.

    The check requests a block, which an orderer serves only while it knows the channel's leader.
    """
    address = f"{HOST}:{admin.organisation_directory.site.get_servers('orderer')[0].port}"
    tls_root = admin.profile.connection.tls_roots[admin.organisation_directory.name].encode()
    seek_oldest = SeekInfo(start={"oldest": {}}, stop={"oldest": {}})
    with open_channel(admin.profile, address, tls_root) as connection:
        for channel in CHANNELS:
            request = admin.signer.create_envelope(
                common.DELIVER_SEEK_INFO, channel, seek_oldest, admin.profile.tls_certificate
            )
            with suppress(grpc.RpcError):
                responses = AtomicBroadcastStub(connection).Deliver(iter([request]), timeout=_TIMEOUT_SECONDS)
                if next(responses).HasField("block"):
                    continue
            raise Unavailable(f"The orderers of channel {channel} have no leader: a majority of them must be up.")


def _endorse_probe_query(client: Client, channel: str, organisations: Sequence[str]) -> None:
    """Endorse a query without submitting it. Unlike an evaluation, an endorsement involves the other organisations."""
    proposal, deadline = client.propose(channel, *_PROBE_QUERIES[channel]), Deadline(_TIMEOUT_SECONDS)
    request = gateway.EndorseRequest(
        transaction_id=proposal.transaction_id,
        channel_id=channel,
        proposed_transaction=proposal.signed,
        endorsing_organizations=organisations,
    )
    with suppress(Refused):
        proposal.peers.call_with_failover(
            lambda peer: peer.gateway.Endorse(request, timeout=deadline.remaining_seconds), deadline
        )
