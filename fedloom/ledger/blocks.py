"""Fabric's blocks: their hash chain and the orderer's signature."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from fabric_protos.common import common_pb2 as common
from google.protobuf.message import DecodeError

from fedloom.ledger.channel import Channel, identify_signer
from fedloom.ledger.signatures import Signer

_INTEGER, _OCTET_STRING, _SEQUENCE = 0x02, 0x04, 0x30


def build_block(previous_header: Any | None, envelopes: Sequence[bytes], orderer: Signer) -> Any:
    """Return the signed block after `previous_header`, or a genesis block if that is None, without validation codes."""
    block = common.Block(data={"data": envelopes}, metadata={"metadata": [b""] * len(common.BlockMetadataIndex.keys())})
    if previous_header:
        block.header.number = previous_header.number + 1
        block.header.previous_hash = compute_block_hash(previous_header)
    block.header.data_hash = compute_data_hash(block)
    value = common.OrdererBlockMetadata(last_config={"index": 0}).SerializeToString()
    header = orderer.create_signature_header().SerializeToString()
    signature = {
        "signature_header": header,
        "signature": orderer.sign_message(value + header + _encode_header(block.header)),
    }
    metadata = common.Metadata(value=value, signatures=[signature])
    block.metadata.metadata[common.SIGNATURES] = metadata.SerializeToString()
    return block


def find_block_error(block: Any, previous_header: Any, channel: Channel) -> str | None:
    """Return why `block` is not an intact, signed successor of `previous_header`, or None if it is one."""
    header = block.header
    if header.number != previous_header.number + 1:
        return f"block {header.number} is in its place"
    if header.previous_hash != compute_block_hash(previous_header):
        return f"it does not name the hash of block {previous_header.number}"
    if header.data_hash != compute_data_hash(block):
        return "its transactions do not match its hash"
    if not all(map(_is_single_envelope, block.data.data)):
        return "its transactions are not divided as they were signed"
    return None if _is_signed_by_orderer(block, channel) else "no orderer of the channel signed it"


def _is_single_envelope(content: bytes) -> bool:
    """Return True for exactly one Envelope. The data hash ignores boundaries, so merging two could hide the first."""
    try:
        envelope = common.Envelope.FromString(content)
    except DecodeError:
        return False
    return bool(envelope.payload and envelope.signature and envelope.SerializeToString() == content)


def _is_signed_by_orderer(block: Any, channel: Channel) -> bool:
    try:
        metadata = common.Metadata.FromString(block.metadata.metadata[common.SIGNATURES])
        creators = [
            common.SignatureHeader.FromString(signature.signature_header).creator for signature in metadata.signatures
        ]
    except (DecodeError, IndexError):
        return False
    header = _encode_header(block.header)
    signers = (
        identify_signer(
            channel.orderers, creator, metadata.value + signature.signature_header + header, signature.signature
        )
        for creator, signature in zip(creators, metadata.signatures, strict=True)
    )
    return any(member and member.unit == "orderer" for member in signers)


def compute_block_hash(header: Any) -> bytes:
    """Return the hash of a BlockHeader, which the next block holds as `previous_hash`."""
    return sha256(_encode_header(header)).digest()


def compute_data_hash(block: Any) -> bytes:
    """Return the SHA-256 of the block's concatenated envelopes."""
    return sha256(b"".join(block.data.data)).digest()


def _encode_header(header: Any) -> bytes:
    """Return the ASN.1 encoding that is hashed and signed. Protobuf has no canonical form."""
    number = header.number.to_bytes(header.number.bit_length() // 8 + 1, "big")
    fields = (
        _encode_der(_INTEGER, number)
        + _encode_der(_OCTET_STRING, header.previous_hash)
        + _encode_der(_OCTET_STRING, header.data_hash)
    )
    return _encode_der(_SEQUENCE, fields)


def _encode_der(tag: int, content: bytes) -> bytes:
    if len(content) > 127:
        raise ValueError("a block's header holds more than a number and two hashes")
    return bytes([tag, len(content)]) + content
