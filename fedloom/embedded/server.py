"""Assembles the embedded ledger and serves it until a signal arrives."""

import asyncio
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import grpc
from fabric_protos.gateway.gateway_pb2_grpc import add_GatewayServicer_to_server
from fabric_protos.peer.peer_pb2_grpc import add_EndorserServicer_to_server

from fedloom.common.errors import UserError
from fedloom.embedded.admission import MAX_TRANSACTION_BYTES
from fedloom.embedded.chain import Chain
from fedloom.embedded.chaincode import ChaincodeConnection
from fedloom.embedded.config import EmbeddedConfig, OrganisationConfig
from fedloom.embedded.database import Database
from fedloom.embedded.genesis import build_genesis_block
from fedloom.embedded.service import PeerService
from fedloom.ledger.signatures import Signer

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise two ledgers could share a port, and each get some of its calls.
    ("grpc.max_receive_message_length", 2 * MAX_TRANSACTION_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


async def serve_ledger(config: EmbeddedConfig) -> None:
    """Serve every organisation's port until SIGINT or SIGTERM, or until a commit fails."""
    orderer = _load_signer(config.orderer.organisation, config.orderer.identity)
    peers = [_load_signer(organisation.name, organisation.peer) for organisation in config.organisations]
    stopped = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopped.set)
    async with AsyncExitStack() as stack:
        database = Database(config.database)
        stack.callback(database.close)
        chains = {
            name: Chain(database, build_genesis_block(name, config, orderer), orderer) for name in config.channels
        }
        chaincode = ChaincodeConnection(config.chaincode, chains)
        for index, organisation in enumerate(config.organisations):
            service = PeerService(organisation.address, peers[index:] + peers[:index], chains, chaincode)
            server = _create_server(service, organisation, config)
            await server.start()
            stack.push_async_callback(server.stop, None)
        coroutines = [
            stopped.wait(),
            chaincode.run_connection_loop(),
            *(chain.run_commit_loop() for chain in chains.values()),
        ]
        done, pending = await asyncio.wait(map(asyncio.ensure_future, coroutines), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()  # Otherwise a queued transaction would be committed to a closed database.
        for task in done:
            task.result()  # A commit that fails, as on a full disk, ends the process; a restart resumes the chain.


def _load_signer(organisation: str, directory: Path) -> Signer:
    return Signer(organisation, (directory / "cert.pem").read_bytes(), (directory / "key.pem").read_bytes())


def _create_server(service: PeerService, organisation: OrganisationConfig, config: EmbeddedConfig) -> grpc.aio.Server:
    server = grpc.aio.server(options=_OPTIONS)
    add_GatewayServicer_to_server(service, server)
    add_EndorserServicer_to_server(service, server)
    credentials = grpc.ssl_server_credentials(
        [((organisation.peer / "tls-key.pem").read_bytes(), (organisation.peer / "tls-cert.pem").read_bytes())],
        root_certificates=b"\n".join(member.tls_root.read_bytes() for member in config.organisations),
        require_client_auth=True,
    )
    try:
        server.add_secure_port(organisation.address, credentials)
    except RuntimeError as error:
        raise UserError(
            f"Cannot listen on {organisation.address}. Free the port, or correct the TLS files in {organisation.peer}."
        ) from error
    return server
