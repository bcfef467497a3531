"""Reads the public files that members send each other, and computes fingerprints to compare out of band."""

from hashlib import sha256
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic_core import from_json

from fedloom.common.config import Settings, validate_settings
from fedloom.common.errors import UserError

_MAX_BYTES = 4 << 20


class ExchangeFile(Settings):
    """The base class of the JSON files that members send each other."""

    file_description: ClassVar[str]
    """The name of this file type in error messages."""


_FileT = TypeVar("_FileT", bound=ExchangeFile)


def compute_fingerprint(content: bytes) -> str:
    """Return the first 128 bits of the SHA-256 of `content`, in groups of four hex digits that can be read aloud."""
    return sha256(content).digest()[:16].hex("-", 2)


def read_text(path: Path) -> str:
    """Read an untrusted text file of at most 4 MiB, dropping a byte order mark and replacing invalid UTF-8."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(content) > _MAX_BYTES:
        raise UserError(f"{path} is larger than 4 MiB, the limit for a file from another member. Check the path.")
    return content.decode("utf-8-sig", errors="replace")


def read_model(model_type: type[_FileT], path: Path) -> _FileT:
    """Read the JSON file `path` and validate it as a `model_type`."""
    error_prefix = f"{path} is not a {model_type.file_description} file"
    try:
        values = from_json(read_text(path))
    except ValueError as error:
        raise UserError(f"{error_prefix} ({error}). Check the path, or ask the sender for another copy.") from error
    expected_keys = {field.alias or name for name, field in model_type.model_fields.items()}
    if not isinstance(values, dict) or expected_keys.isdisjoint(values):
        raise UserError(f"{error_prefix}. Check the path.")
    return validate_settings(model_type, values, error_prefix)
