"""Replay of a channel from its genesis block, with the validation that a peer performs."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.x509 import InvalidVersion
from fabric_protos.peer.chaincode_pb2 import ChaincodeInvocationSpec
from fabric_protos.peer.lifecycle.lifecycle_pb2 import (
    ApproveChaincodeDefinitionForMyOrgArgs,
    CommitChaincodeDefinitionArgs,
)
from fabric_protos.peer.proposal_pb2 import ChaincodeProposalPayload
from google.protobuf.message import DecodeError

from fedloom.audit.bundle import ChainHead, format_block_location
from fedloom.audit.errors import AuditError, require_true
from fedloom.audit.trust import get_channel_roots
from fedloom.ledger.blocks import compute_block_hash, compute_data_hash, find_block_error
from fedloom.ledger.channel import Channel, RootCertificates
from fedloom.ledger.config_validation import apply_config_block, find_signing_admins, is_config_block
from fedloom.ledger.profile import CHAINCODE
from fedloom.ledger.validation import (
    LIFECYCLE,
    VALID,
    SignedRequest,
    StateKey,
    ValidationResult,
    Version,
    validate_block,
)

_SCHEMA = """
CREATE TABLE versions (
    namespace, collection, name, block_number, transaction_index, PRIMARY KEY (namespace, collection, name)
) WITHOUT ROWID;
CREATE TABLE transactions (id PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE blocks (hash PRIMARY KEY, number) WITHOUT ROWID;
"""
_KEY_CONDITION = "namespace = ? AND collection = ? AND name = ?"
_CONFIG_ERRORS = (DecodeError, ValueError, TypeError, UnsupportedAlgorithm, InvalidVersion)


class ChannelReplay:
    """The state of one channel while its blocks are replayed. What grows with the chain is kept in `database`."""

    def __init__(self, name: str, genesis: Any, database: sqlite3.Connection) -> None:
        location, header = format_block_location(name, 0), genesis.header
        require_true(not header.number and not header.previous_hash, location, "it is not the first block of a chain")
        is_intact = header.data_hash == compute_data_hash(genesis)
        require_true(is_intact, location, "its configuration does not match its hash")
        try:
            self.channel = Channel.from_config_block(genesis)
            self.genesis_roots = get_channel_roots(self.channel)
        except _CONFIG_ERRORS:
            raise AuditError(location, "its configuration cannot be read") from None
        require_true(self.channel.name == name, location, "it begins another channel")
        self.all_roots = set(self.genesis_roots)
        """The roots of every configuration that the channel has had."""
        self.changes: list[str] = []
        """A description of each change to the configuration or the chaincode definition."""
        self._organisations_by_block = {0: set(self.channel.organisations)}
        """The channel's organisations, by the number of the configuration block that lists them."""
        self.transaction_count = self.invalid_transaction_count = 0
        self._definition_approvals: dict[tuple[int, str], set[str]] = defaultdict(set)
        self._database = database
        database.executescript(_SCHEMA)
        self._append_header(header)

    @property
    def head(self) -> ChainHead:
        """The last block replayed."""
        return ChainHead(block=self._last_header.number, hash=compute_block_hash(self._last_header).hex())

    def find_block_number(self, block_hash: str) -> int | None:
        """Return the number of the replayed block with `block_hash`, or None."""
        row = self._database.execute("SELECT number FROM blocks WHERE hash = ?", (block_hash,)).fetchone()
        return row[0] if row else None

    def get_organisations(self, block_number: int) -> set[str]:
        """Return the names of the channel's organisations at the replayed block `block_number`."""
        config_block_number = max(number for number in self._organisations_by_block if number <= block_number)
        return self._organisations_by_block[config_block_number]

    def replay_blocks(self, blocks: Iterable[Any]) -> Iterator[tuple[Version, ValidationResult]]:
        """Verify the blocks after the genesis block, and yield each valid transaction with its position."""
        for block in blocks:
            block_number = self._last_header.number + 1
            location = format_block_location(self.channel.name, block_number)
            # Check 2: the block extends the hash chain, and an orderer signed it.
            if reason := find_block_error(block, self._last_header, self.channel):
                raise AuditError(location, reason)
            self._append_header(block.header)
            if is_config_block(block):
                self._apply_config_change(block, location)
                continue
            # Check 4: a transaction's validity follows from its signatures, endorsements and read set.
            results = validate_block(block, self.channel, self._get_key_version, self._has_transaction)
            for transaction_index, result in enumerate(results):
                position = Version(block_number, transaction_index)
                self._commit_transaction(result, position)
                if result.code == VALID:
                    self._check_chaincode_lifecycle(result, location)
                    yield position, result

    def _append_header(self, header: Any) -> None:
        self._last_header = header
        self._database.execute("INSERT INTO blocks VALUES (?, ?)", (compute_block_hash(header).hex(), header.number))

    def _get_key_version(self, key: StateKey) -> Version | None:
        query = f"SELECT block_number, transaction_index FROM versions WHERE {_KEY_CONDITION}"
        row = self._database.execute(query, key).fetchone()
        return Version(*row) if row else None

    def _has_transaction(self, transaction_id: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM transactions WHERE id = ?", (transaction_id,)).fetchone())

    def _commit_transaction(self, result: ValidationResult, position: Version) -> None:
        self.transaction_count += 1
        self.invalid_transaction_count += result.code != VALID
        self._database.execute("INSERT OR IGNORE INTO transactions VALUES (?)", (result.transaction_id,))
        for key, value in result.effects.writes.items():
            if value is None:
                self._database.execute(f"DELETE FROM versions WHERE {_KEY_CONDITION}", key)
            else:
                self._database.execute("REPLACE INTO versions VALUES (?, ?, ?, ?, ?)", (*key, *position))

    def _apply_config_change(self, block: Any, location: str) -> None:
        # Check 3: the new configuration is the old one with an update that the required admins signed.
        previous = self.channel
        try:
            self.channel = apply_config_block(previous, block)
            self.all_roots |= get_channel_roots(self.channel)
        except _CONFIG_ERRORS as error:
            raise AuditError(location, error) from None
        self._organisations_by_block[block.header.number] = set(self.channel.organisations)
        description = "; ".join(_describe_root_changes(previous.organisations, self.channel.organisations))
        self._record_change(location, description or "settings changed", find_signing_admins(previous, block))

    def _check_chaincode_lifecycle(self, result: ValidationResult, location: str) -> None:
        # Check 3: a majority of admins approved each chaincode definition. The peers' endorsements do not show that.
        assert result.request
        writes, creator = result.effects.writes, result.request.creator
        if not any(key.namespace == LIFECYCLE for key in writes):
            return
        function, argument = parse_invocation(result.request)
        if function == "ApproveChaincodeDefinitionForMyOrg" and creator.unit == "admin":
            definition = _parse_definition(ApproveChaincodeDefinitionForMyOrgArgs, argument)
            self._definition_approvals[definition].add(creator.organisation)
        if StateKey(LIFECYCLE, "", f"namespaces/fields/{CHAINCODE}/Sequence".encode()) in writes:
            sequence, _ = definition = _parse_definition(CommitChaincodeDefinitionArgs, argument)
            approvers = self._definition_approvals[definition] & self.channel.organisations.keys()
            is_approved = sequence and len(approvers) >= self.channel.majority
            reason = "it defines the contract without the approval of a majority of the admins"
            require_true(is_approved, location, reason)
            if sequence > 1:
                self._record_change(location, f"the contract was upgraded to definition {sequence}", approvers)

    def _record_change(self, location: str, description: str, signers: set[str]) -> None:
        self.changes.append(f"{location}: {description}. Signed by the admins of {', '.join(sorted(signers))}.")


def parse_invocation(request: SignedRequest) -> tuple[str, bytes]:
    """Return the chaincode function and its single argument, or two empty values if `request` has another form."""
    try:
        payload = ChaincodeProposalPayload.FromString(request.payload)
        function, argument = ChaincodeInvocationSpec.FromString(payload.input).chaincode_spec.input.args
        return function.decode(), argument
    except (DecodeError, ValueError):
        return "", b""


def _parse_definition(message_type: Any, argument: bytes) -> tuple[int, str]:
    """Return the sequence and version in a definition of Fedloom's chaincode, or (0, "") for anything else."""
    try:
        definition = message_type.FromString(argument)
    except DecodeError:
        return 0, ""
    return (definition.sequence, definition.version) if definition.name == CHAINCODE else (0, "")


def _describe_root_changes(before: RootCertificates, after: RootCertificates) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after:
            yield f"{name} {'joined' if name in after else 'left'}"
        elif {root.pem for root in before[name]} != {root.pem for root in after[name]}:
            yield f"{name}'s root certificates changed"
        elif before[name] != after[name]:
            yield f"{name}'s list of revoked certificates changed"
