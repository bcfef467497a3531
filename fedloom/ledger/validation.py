"""Fabric's validation of a block's transactions, as pure functions without network, disk or clock.

A transaction is valid when:
1. a member of the channel signed it, and its id is the hash of its nonce and that member;
2. the endorsed result belongs to its proposal;
3. no earlier transaction has its id;
4. peers of a majority of the organisations endorsed the result;
5. nothing that it read has changed since.

That is the policy of Fedloom's networks. Transactions with range reads, which the contract makes in queries only, and
configuration updates, which `config_validation` checks, are NOT_VALIDATED here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from fabric_protos.common import common_pb2 as common
from fabric_protos.ledger.rwset.kvrwset.kv_rwset_pb2 import HashedRWSet, KVRWSet
from fabric_protos.ledger.rwset.rwset_pb2 import TxReadWriteSet
from fabric_protos.peer.chaincode_event_pb2 import ChaincodeEvent
from fabric_protos.peer.proposal_pb2 import ChaincodeAction
from fabric_protos.peer.proposal_response_pb2 import ProposalResponsePayload
from fabric_protos.peer.transaction_pb2 import ChaincodeActionPayload, Transaction, TxValidationCode
from google.protobuf.message import DecodeError

from fedloom.ledger.channel import Channel, Member, identify_signer
from fedloom.ledger.signatures import compute_transaction_id

VALID: int = TxValidationCode.VALID

LIFECYCLE = "_lifecycle"
_IMPLICIT_COLLECTION_PREFIX = "_implicit_org_"


class StateKey(NamedTuple):
    """A key of the state database. Public state has no `collection`; a private key's `name` is its hash."""

    namespace: str
    collection: str
    name: bytes


class Version(NamedTuple):
    """The position of the transaction that last wrote a key."""

    block_number: int
    transaction_index: int


@dataclass
class TransactionEffects:
    """A transaction's reads, writes and event. A private value is given by its hash, and a deletion by None."""

    reads: dict[StateKey, Version | None] = field(default_factory=dict)
    writes: dict[StateKey, bytes | None] = field(default_factory=dict)
    purges: set[StateKey] = field(default_factory=set)
    has_range_reads: bool = False
    event: Any = None


class SignedRequest(NamedTuple):
    """The part of a transaction that its creator chose and signed."""

    creator: Member
    timestamp_seconds: int
    """Unix time by the creator's clock."""
    payload: bytes
    """A ChaincodeProposalPayload."""


@dataclass(frozen=True)
class ValidationResult:
    """The outcome of validating one transaction."""

    transaction_id: str
    code: int
    """A TxValidationCode."""
    effects: TransactionEffects = field(default_factory=TransactionEffects)
    """Empty unless the transaction is valid."""
    request: SignedRequest | None = None


class _InvalidTransactionError(Exception):
    """A transaction is invalid. The argument is the name of a TxValidationCode."""


def validate_block(
    block: Any,
    channel: Channel,
    get_version: Callable[[StateKey], Version | None],
    is_known_transaction: Callable[[str], bool],
) -> list[ValidationResult]:
    """Return the validation result of each transaction in `block`.

    `get_version` and `is_known_transaction` describe the earlier blocks: each key's version, and whether they hold a
    transaction id, valid or not.
    """
    results = []
    block_transaction_ids: set[str] = set()
    written_keys: set[StateKey] = set()
    for envelope in block.data.data:
        transaction_id = ""
        try:
            envelope, payload, header = _unpack_envelope(envelope)
            transaction_id = header.tx_id
            creator = _verify_creator(envelope, payload, header, channel)
            action, proposal_payload = _extract_endorsed_action(payload)
            _require_valid(not is_known_transaction(transaction_id), "DUPLICATE_TXID")
            effects = _extract_effects(action)
            _require_valid(_is_endorsed(action, effects, channel), "ENDORSEMENT_POLICY_FAILURE")
            _require_valid(transaction_id not in block_transaction_ids, "DUPLICATE_TXID")
            block_transaction_ids.add(transaction_id)
            reads_are_current = all(
                key not in written_keys and get_version(key) == read for key, read in effects.reads.items()
            )
            _require_valid(reads_are_current, "MVCC_READ_CONFLICT")
            _require_valid(not effects.has_range_reads, "NOT_VALIDATED")
        except _InvalidTransactionError as invalid:
            results.append(ValidationResult(transaction_id, TxValidationCode.Value(str(invalid))))
        else:
            written_keys.update(effects.writes)
            results.append(
                ValidationResult(
                    transaction_id, VALID, effects, SignedRequest(creator, header.timestamp.seconds, proposal_payload)
                )
            )
    return results


def compute_proposal_hash(channel_header: bytes, signature_header: bytes, public_payload: bytes) -> bytes:
    """Return the hash that binds an endorsement to its proposal. `public_payload` has no transient data."""
    return sha256(channel_header + signature_header + public_payload).digest()


def _require_valid(condition: object, code: str) -> None:
    if not condition:
        raise _InvalidTransactionError(code)


def _parse_message(message_type: Any, content: bytes, code: str) -> Any:
    try:
        return message_type.FromString(content)
    except DecodeError:
        raise _InvalidTransactionError(code) from None


def _unpack_envelope(content: bytes) -> tuple[Any, Any, Any]:
    envelope = _parse_message(common.Envelope, content, "INVALID_OTHER_REASON")
    payload = _parse_message(common.Payload, envelope.payload, "BAD_PAYLOAD")
    return envelope, payload, _parse_message(common.ChannelHeader, payload.header.channel_header, "BAD_COMMON_HEADER")


def _verify_creator(envelope: Any, payload: Any, header: Any, channel: Channel) -> Member:
    _require_valid(header.type != common.CONFIG, "NOT_VALIDATED")
    signature_header = _parse_message(common.SignatureHeader, payload.header.signature_header, "BAD_COMMON_HEADER")
    well_formed = (
        header.type == common.ENDORSER_TRANSACTION
        and not header.epoch
        and signature_header.nonce
        and signature_header.creator
    )
    _require_valid(well_formed, "BAD_COMMON_HEADER")
    members = {**channel.orderers, **channel.organisations}
    if not (creator := identify_signer(members, signature_header.creator, envelope.payload, envelope.signature)):
        raise _InvalidTransactionError("BAD_CREATOR_SIGNATURE")
    _require_valid(header.tx_id == compute_transaction_id(signature_header), "BAD_PROPOSAL_TXID")
    _require_valid(header.channel_id == channel.name, "TARGET_CHAIN_NOT_FOUND")
    return creator


def _extract_endorsed_action(payload: Any) -> tuple[Any, bytes]:
    code = "INVALID_ENDORSER_TRANSACTION"
    actions = _parse_message(Transaction, payload.data, code).actions
    _require_valid(len(actions) == 1, code)
    content = _parse_message(ChaincodeActionPayload, actions[0].payload, code)
    response = _parse_message(ProposalResponsePayload, content.action.proposal_response_payload, code)
    proposal_hash = compute_proposal_hash(
        payload.header.channel_header, actions[0].header, content.chaincode_proposal_payload
    )
    _require_valid(response.proposal_hash == proposal_hash, code)
    return content.action, content.chaincode_proposal_payload


def _extract_effects(action: Any) -> TransactionEffects:
    extension = ProposalResponsePayload.FromString(action.proposal_response_payload).extension
    result = _parse_message(ChaincodeAction, extension, "BAD_RESPONSE_PAYLOAD")
    effects = TransactionEffects(
        event=_parse_message(ChaincodeEvent, result.events, "INVALID_OTHER_REASON") if result.events else None
    )
    for namespace_set in _parse_message(TxReadWriteSet, result.results, "BAD_RWSET").ns_rwset:
        public = _parse_message(KVRWSet, namespace_set.rwset, "BAD_RWSET")
        effects.has_range_reads |= bool(public.range_queries_info)
        for read in public.reads:
            effects.reads[StateKey(namespace_set.namespace, "", read.key.encode())] = _get_read_version(read)
        for write in public.writes:
            effects.writes[StateKey(namespace_set.namespace, "", write.key.encode())] = _get_written_value(
                write, write.value
            )
        for collection in namespace_set.collection_hashed_rwset:
            hashed = _parse_message(HashedRWSet, collection.hashed_rwset, "BAD_RWSET")
            for read in hashed.hashed_reads:
                key = StateKey(namespace_set.namespace, collection.collection_name, read.key_hash)
                effects.reads[key] = _get_read_version(read)
            for write in hashed.hashed_writes:
                key = StateKey(namespace_set.namespace, collection.collection_name, write.key_hash)
                effects.writes[key] = _get_written_value(write, write.value_hash)
                if write.is_purge:
                    effects.purges.add(key)
    return effects


def _get_read_version(read: Any) -> Version | None:
    return Version(read.version.block_num, read.version.tx_num) if read.HasField("version") else None


def _get_written_value(write: Any, value: bytes) -> bytes | None:
    return value if value and not write.is_delete else None


def _is_endorsed(action: Any, effects: TransactionEffects, channel: Channel) -> bool:
    signers = (
        identify_signer(
            channel.organisations,
            endorsement.endorser,
            action.proposal_response_payload + endorsement.endorser,
            endorsement.signature,
        )
        for endorsement in action.endorsements
    )
    endorsers = {member.organisation for member in signers if member and member.unit == "peer"}
    collections = {(key.namespace, key.collection) for key in effects.writes}
    if collections and all(
        namespace == LIFECYCLE and name.startswith(_IMPLICIT_COLLECTION_PREFIX) for namespace, name in collections
    ):
        # An organisation approves a chaincode definition in its implicit collection, which only it endorses.
        return {name.removeprefix(_IMPLICIT_COLLECTION_PREFIX) for _, name in collections} <= endorsers
    return len(endorsers) >= channel.majority
