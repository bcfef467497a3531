"""One channel's chain: it orders envelopes into blocks, validates them and commits them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fabric_protos.common.common_pb2 import CONFIG, TRANSACTIONS_FILTER

from fedloom.common.errors import UserError
from fedloom.embedded.database import Database
from fedloom.ledger.blocks import build_block
from fedloom.ledger.channel import Channel
from fedloom.ledger.signatures import Signer
from fedloom.ledger.validation import VALID, StateKey, TransactionEffects, ValidationResult, validate_block

BATCH_SECONDS = 0.01
MAX_BLOCK_TRANSACTIONS = 100
_LAST_CONFIG_KEY = StateKey("", "", b"configured")
"""A state key whose version is the position of the latest config block after the genesis block."""


class Chain:
    """The chain of the channel that `genesis` names. It resumes from `database`, or else starts with that block."""

    def __init__(self, database: Database, genesis: Any, orderer: Signer) -> None:
        self.database = database
        self.channel = Channel.from_config_block(genesis)
        self.name = self.channel.name
        if not database.get_height(self.name):
            self._append_block(genesis, [ValidationResult("", VALID)])
        elif Channel.from_config_block(database.get_block(self.name, 0)) != self.channel:
            raise UserError(
                f"Channel {self.name} was made with other organisations or root certificates. "
                "Restore them, or start a network in a new directory."
            )
        config_version = database.read_state(self.name, _LAST_CONFIG_KEY)[0]
        self.channel = Channel.from_config_block(
            database.get_block(self.name, config_version.block_number if config_version else 0)
        )
        self.head = database.get_block(self.name, database.get_height(self.name) - 1).header
        self._orderer = orderer
        self._pending_envelopes: asyncio.Queue[bytes] = asyncio.Queue(10 * MAX_BLOCK_TRANSACTIONS)
        self._block_committed = asyncio.Event()
        self._reader_count = 0
        self._no_readers, self._readable = asyncio.Event(), asyncio.Event()
        self._readable.set()

    @property
    def height(self) -> int:
        """The number of committed blocks."""
        return int(self.head.number) + 1

    async def enqueue_envelope(self, envelope: bytes) -> None:
        """Queue a transaction for the next block. This waits while the queue is full."""
        await self._pending_envelopes.put(envelope)

    def commit_config(self, config_envelope: Any) -> None:
        """Commit a ConfigEnvelope in a block of its own."""
        envelope = self._orderer.create_envelope(CONFIG, self.name, config_envelope)
        block = build_block(self.head, [envelope.SerializeToString()], self._orderer)
        self._append_block(block, [ValidationResult("", VALID, TransactionEffects(writes={_LAST_CONFIG_KEY: b"1"}))])
        self.channel, self.head = Channel.from_config_block(block), block.header
        self._notify_new_block()

    async def wait_for_next_block(self) -> None:
        """Wait until another block is committed."""
        await self._block_committed.wait()

    @asynccontextmanager
    async def acquire_read_lock(self) -> AsyncIterator[None]:
        """Block commits, so that a simulation reads one consistent state. A pending commit precedes new readers."""
        while not self._readable.is_set():
            await self._readable.wait()
        self._reader_count += 1
        try:
            yield
        finally:
            self._reader_count -= 1
            if not self._reader_count:
                self._no_readers.set()

    async def run_commit_loop(self) -> None:
        """Batch the queued envelopes into blocks and commit them, until cancelled."""
        while True:
            envelopes = [await self._pending_envelopes.get()]
            await asyncio.sleep(BATCH_SECONDS)
            self._readable.clear()
            if self._reader_count:
                self._no_readers.clear()
                await self._no_readers.wait()
            while len(envelopes) < MAX_BLOCK_TRANSACTIONS and not self._pending_envelopes.empty():
                envelopes.append(self._pending_envelopes.get_nowait())
            self._commit_block(envelopes)
            self._readable.set()
            self._notify_new_block()

    def _notify_new_block(self) -> None:
        self._block_committed.set()
        self._block_committed = asyncio.Event()

    def _commit_block(self, envelopes: list[bytes]) -> None:
        block = build_block(self.head, envelopes, self._orderer)
        results = validate_block(
            block,
            self.channel,
            get_version=lambda key: self.database.read_state(self.name, key)[0],
            is_known_transaction=lambda transaction_id: (
                self.database.get_transaction_status(self.name, transaction_id) is not None
            ),
        )
        self._append_block(block, results)
        self.head = block.header

    def _append_block(self, block: Any, results: list[ValidationResult]) -> None:
        block.metadata.metadata[TRANSACTIONS_FILTER] = bytes(result.code for result in results)
        self.database.append_block(self.name, block, results)
