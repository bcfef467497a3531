"""The file in which an organisation stores one round's counts. The ledger has only its digest."""

import re
import secrets
from typing import Annotated, Self

from pydantic import BaseModel, Field

from fedloom.metrics.counts import Counts
from fedloom.tensors.weights import DIGEST_PATTERN, MalformedError

MAX_METRICS_FILE_BYTES = 1 << 20

_MAX_NAMES, _MAX_NAME_LENGTH = 64, 64


class MetricsFile(BaseModel):
    """One organisation's counts for one final round. It names both, so that no one can post it as their own."""

    job: str
    round: int
    organisation: str
    salt: str = Field(default_factory=lambda: secrets.token_hex(32))
    """Without it, anyone could find the counts by hashing guesses."""
    counts: dict[Annotated[str, Field(max_length=_MAX_NAME_LENGTH)], list[int]] = Field(max_length=_MAX_NAMES)
    exact_sha256: str | None = Field(default=None, pattern=DIGEST_PATTERN)
    """In a released file, the digest of the file with the exact counts, which stays at the organisation."""

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        return self.model_dump_json(exclude_none=True).encode()

    @classmethod
    def from_bytes(cls, content: bytes, job_name: str, round_number: int, organisation: str) -> Self:
        """Parse `content`. Raise ValueError if it is malformed, or is for another job, round or organisation."""
        metrics_file = cls.model_validate_json(content)
        if (metrics_file.job, metrics_file.round, metrics_file.organisation) != (job_name, round_number, organisation):
            raise MalformedError("the metrics file is for another job, round or organisation")
        return metrics_file


def encode_digest(digest: str) -> Counts:
    """Return the `counts` argument of `Measure` that holds only a metrics file's `digest`."""
    return {digest: ()}


def decode_digest(posted_counts: Counts) -> str | None:
    """Return the digest that `encode_digest` encoded, or None if `posted_counts` are the counts themselves."""
    return next((name for name in posted_counts if re.fullmatch(DIGEST_PATTERN, name)), None)
