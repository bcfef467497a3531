"""The file format of an audit bundle, which `docs/audit.md` describes. Every byte in a bundle is signed or hashed."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from fabric_protos.common import common_pb2 as common
from google.protobuf.message import DecodeError
from pydantic import BaseModel, Field, ValidationError

from fedloom.audit.errors import AuditError, require_true
from fedloom.ledger.profile import JOB_NAME_PATTERN, MAIN_CHANNEL, POOL_CHANNEL
from fedloom.tensors.weights import compute_digest

FORMAT_VERSION = 1
MANIFEST_FILE, SIGNATURE_FILE = "bundle.json", "bundle.sig"
BLOCK_FILES = {channel: f"{channel}.blocks" for channel in (MAIN_CHANNEL, POOL_CHANNEL)}
_MODELS_DIRECTORY, _UPDATES_DIRECTORY = "models", "updates"
TOP_LEVEL_ENTRIES = {MANIFEST_FILE, SIGNATURE_FILE, *BLOCK_FILES.values(), _MODELS_DIRECTORY, _UPDATES_DIRECTORY}

_MAX_MANIFEST_BYTES = 64 << 10
_MAX_BLOCK_BYTES = 100 << 20
_LENGTH_PREFIX_BYTES = 4


class ChainHead(BaseModel):
    """The number and the hash of a channel's last block."""

    block: int
    hash: str


class _FormatHeader(BaseModel):
    format: int


class Manifest(BaseModel):
    """The content of `bundle.json`, which the exporting admin signs. The attributes are its keys."""

    format: Literal[1] = 1
    job: Annotated[str, Field(pattern=f"^{JOB_NAME_PATTERN}$")]
    heads: dict[str, ChainHead]
    organisation: str
    certificate: str


def get_model_path(digest: str) -> str:
    """Return the relative path of a model, a layout or an aggregation report."""
    return f"{_MODELS_DIRECTORY}/{digest}"


def get_update_path(round_number: int, digest: str) -> str:
    """Return the relative path of an update, or of a file that a secret-shared round revealed."""
    return f"{_UPDATES_DIRECTORY}/{round_number}/{digest}"


def write_block(file: BinaryIO, block: Any) -> None:
    """Append the signed parts of `block` to `file`, after their length."""
    content = _serialise_signed_parts(block)
    file.write(len(content).to_bytes(_LENGTH_PREFIX_BYTES) + content)


def format_block_location(channel: str, block_number: int) -> str:
    """Return the location that an `AuditError` gives for a block."""
    return f"Block {block_number} of channel {channel}"


class BundleReader:
    """Reads an untrusted bundle directory. A missing, oversized or malformed file raises `AuditError`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_manifest(self) -> tuple[Manifest, bytes, bytes]:
        """Return the parsed manifest, its bytes and their signature."""
        content = self._read_file(MANIFEST_FILE, _MAX_MANIFEST_BYTES, MANIFEST_FILE)
        try:
            version = _FormatHeader.model_validate_json(content).format
            reason = f"it has format {version}, and this release reads {FORMAT_VERSION}. Upgrade"
            require_true(version == FORMAT_VERSION, MANIFEST_FILE, reason)
            manifest = Manifest.model_validate_json(content)
        except ValidationError:
            raise AuditError(MANIFEST_FILE, "it is not a bundle's manifest") from None
        return manifest, content, self._read_file(SIGNATURE_FILE, _MAX_MANIFEST_BYTES, SIGNATURE_FILE)

    def read_blocks(self, channel: str) -> Iterator[Any]:
        """Yield the blocks of `channel` in file order. Their hashes and signatures are not verified here."""
        path = BLOCK_FILES[channel]
        remaining_bytes = self._get_file_size(path, path)
        require_true(remaining_bytes, path, "the file is empty")
        with (self._directory / path).open("rb") as file:
            for block_number in itertools.count():
                if not remaining_bytes:
                    return
                location = format_block_location(channel, block_number)
                length = int.from_bytes(file.read(_LENGTH_PREFIX_BYTES))
                remaining_bytes -= _LENGTH_PREFIX_BYTES + length
                require_true(remaining_bytes >= 0, location, "the file is cut short, or the block's length is wrong")
                require_true(length <= _MAX_BLOCK_BYTES, location, "it is longer than any block")
                yield _parse_block(file.read(length), location)

    def has_file(self, path: str) -> bool:
        """Return whether the relative `path` exists."""
        return (self._directory / path).exists()

    def read_verified_file(self, path: str, max_bytes: int, description: str) -> bytes:
        """Return the content of `path`, whose base name must be its digest. Errors begin with `description`."""
        location = f"{description} ({path})"
        content = self._read_file(path, max_bytes, location)
        is_intact = compute_digest(content) == path.rpartition("/")[2]
        require_true(is_intact, location, "the file does not match its digest on the ledger")
        return content

    def _read_file(self, path: str, max_bytes: int, location: str) -> bytes:
        size = self._get_file_size(path, location)
        require_true(size <= max_bytes, location, f"the file is longer than its limit of {max_bytes:,} bytes")
        return (self._directory / path).read_bytes()

    def _get_file_size(self, path: str, location: str) -> int:
        require_true((self._directory / path).is_file(), location, "the file is missing")
        return (self._directory / path).stat().st_size


def _parse_block(content: bytes, location: str) -> Any:
    try:
        block = common.Block.FromString(content)
        is_canonical = block.data.data and _serialise_signed_parts(block) == content
    except (DecodeError, IndexError):
        is_canonical = False
    require_true(is_canonical, location, "it is not in the form of an exported block")
    return block


def _serialise_signed_parts(block: Any) -> bytes:
    """Serialise `block` without the unsigned metadata that a peer adds, such as its validation flags."""
    header = {name: getattr(block.header, name) for name in ("number", "previous_hash", "data_hash")}
    stripped = common.Block(header=header, data={"data": block.data.data})
    if block.header.number:
        signed = common.Metadata.FromString(block.metadata.metadata[common.SIGNATURES])
        signature = {name: getattr(signed.signatures[0], name) for name in ("signature_header", "signature")}
        metadata = common.Metadata(value=signed.value, signatures=[signature])
        stripped.metadata.metadata.append(metadata.SerializeToString())
    return bytes(stripped.SerializeToString())
