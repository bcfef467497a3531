"""The peer's side of the shim protocol. One stream to the chaincode service carries all transactions."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import grpc
from fabric_protos.peer.chaincode_pb2 import ChaincodeAdditionalParams, ChaincodeID, ChaincodeSpec
from fabric_protos.peer.chaincode_shim_pb2_grpc import ChaincodeStub

from fedloom.common.errors import UserError
from fedloom.embedded.chain import Chain
from fedloom.embedded.config import ChaincodeConfig
from fedloom.embedded.simulation import Message, ShimError, TransactionSimulator
from fedloom.ledger.peers import CHANNEL_OPTIONS
from fedloom.ledger.profile import CHAINCODE

CONNECT_TIMEOUT_SECONDS = 1.0
EXECUTION_TIMEOUT_SECONDS = 30.0

_BATCHING = ChaincodeAdditionalParams(
    use_write_batch=True, max_size_write_batch=1000, use_get_multiple_keys=True, max_size_get_multiple_keys=1000
)

log = logging.getLogger(__name__)


class ChaincodeExecutionError(Exception):
    """The chaincode returned no response: it is unreachable, timed out or crashed."""


class ChaincodeConnection:
    """The stream to the chaincode service, which multiplexes transactions by channel and transaction id."""

    def __init__(self, config: ChaincodeConfig, chains: Mapping[str, Chain]) -> None:
        self._config = config
        self._chains = chains
        files = (config.tls_root, config.client_key, config.client_certificate)
        self._credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        self._connected = asyncio.Event()
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._inboxes: dict[tuple[str, str], asyncio.Queue[Any]] = {}  # By channel and transaction id.

    async def run_connection_loop(self) -> None:
        """Dispatch messages until cancelled. A broken stream fails its transactions and reconnects."""
        async with grpc.aio.secure_channel(self._config.address, self._credentials, CHANNEL_OPTIONS) as channel:
            while True:
                self._outbox = asyncio.Queue()
                with suppress(grpc.RpcError):
                    async for message in ChaincodeStub(channel).Connect(
                        _drain_queue(self._outbox), wait_for_ready=True
                    ):
                        self._handle_message(message)
                log.warning("Lost the chaincode at %s; reconnecting.", self._config.address)
                self._connected.clear()
                self._outbox.put_nowait(None)
                for inbox in self._inboxes.values():
                    inbox.put_nowait(Message(type=Message.ERROR, payload=b"chaincode stream terminated"))
                await asyncio.sleep(0.1)

    async def execute_transaction(
        self, simulator: TransactionSimulator, transaction_id: str, arguments: Any, signed_proposal: Any
    ) -> Any:
        """Run the chaincode on the ChaincodeInput `arguments`, and return its COMPLETED message."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                await self._connected.wait()
        except TimeoutError:
            raise ChaincodeExecutionError(f"the chaincode at {self._config.address} is not running") from None
        context = (simulator.chain.name, transaction_id)
        if context in self._inboxes:
            raise ChaincodeExecutionError(f"transaction {transaction_id} is already running")
        inbox = self._inboxes[context] = asyncio.Queue()
        start_message = Message(
            type=Message.TRANSACTION, payload=arguments.SerializeToString(), proposal=signed_proposal
        )
        start_message.channel_id, start_message.txid = context
        self._outbox.put_nowait(start_message)
        try:
            async with asyncio.timeout(EXECUTION_TIMEOUT_SECONDS):
                while (message := await inbox.get()).type not in (Message.COMPLETED, Message.ERROR):
                    await self._serve_request(message, simulator, signed_proposal)
        except TimeoutError:
            raise ChaincodeExecutionError("timeout expired while executing transaction") from None
        finally:
            del self._inboxes[context]
        if message.type == Message.ERROR:
            raise ChaincodeExecutionError(message.payload.decode(errors="replace"))
        return message

    def _handle_message(self, message: Any) -> None:
        if message.type == Message.REGISTER:
            if (name := ChaincodeID.FromString(message.payload).name) != self._config.id:
                raise UserError(f"The chaincode at {self._config.address} is {name}. Start it as {self._config.id}.")
            self._outbox.put_nowait(Message(type=Message.REGISTERED))
            self._outbox.put_nowait(Message(type=Message.READY, payload=_BATCHING.SerializeToString()))
            self._connected.set()
        elif inbox := self._inboxes.get((message.channel_id, message.txid)):
            inbox.put_nowait(message)
        elif message.type not in (Message.COMPLETED, Message.ERROR, Message.KEEPALIVE):
            self._send_reply(message, Message.ERROR, b"the transaction has timed out")

    async def _serve_request(self, request: Any, simulator: TransactionSimulator, signed_proposal: Any) -> None:
        try:
            if request.type == Message.INVOKE_CHAINCODE:
                response = await self._invoke_other_channel(request, signed_proposal)
            else:
                response = simulator.handle_request(request.type, request.payload)
        except (ShimError, ChaincodeExecutionError) as error:
            self._send_reply(request, Message.ERROR, str(error).encode())
        else:
            self._send_reply(request, Message.RESPONSE, response)

    async def _invoke_other_channel(self, request: Any, signed_proposal: Any) -> bytes:
        """Serve a cross-channel call. As on Fabric, neither its reads nor its writes enter the transaction."""
        spec = ChaincodeSpec.FromString(request.payload)
        name, _, channel = spec.chaincode_id.name.partition("/")
        if name != CHAINCODE or channel not in self._chains or channel == request.channel_id:
            raise ShimError(f"cannot call {spec.chaincode_id.name}: only {CHAINCODE} on another channel")
        async with self._chains[channel].acquire_read_lock():
            completed = await self.execute_transaction(
                TransactionSimulator(self._chains[channel]), request.txid, spec.input, signed_proposal
            )
        return bytes(completed.SerializeToString())

    def _send_reply(self, request: Any, message_type: int, payload: bytes) -> None:
        self._outbox.put_nowait(
            Message(type=message_type, payload=payload, txid=request.txid, channel_id=request.channel_id)
        )


async def _drain_queue(outbox: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while (message := await outbox.get()) is not None:
        yield message
