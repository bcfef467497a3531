"""A store's blobs on disk, at `<job>/<namespace>/<digest>`. Access to a blob depends on its namespace."""

import hashlib
import mmap
import os
import re
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedloom.common.files import open_atomic_writer, write_atomically
from fedloom.ledger.profile import JOB_NAME_PATTERN
from fedloom.tensors.weights import BytesLike, MalformedError, compute_digest

MODELS = "models"
"""The namespace of models, their layout and aggregation reports."""
KEYS = "keys"
POOL = "pool"
METRICS = "metrics"
"""The namespace of the metrics files that the job's members release to each other."""
EXACT_METRICS = "exact_metrics"
"""The namespace of the organisation's own unrounded counts, which never leave it."""
_NAMESPACE_PATTERN = "|".join((MODELS, KEYS, POOL, METRICS, EXACT_METRICS, "round-[1-9][0-9]{0,6}"))
_CHECKPOINT_FILE = "bookmark"
_MIN_MMAP_BYTES = 4 << 20


def get_updates_namespace(round_number: int) -> str:
    """Return the namespace of one round's updates."""
    return f"round-{round_number}"


@dataclass(frozen=True)
class BlobKey:
    """The address of a blob. Construction raises MalformedError unless it is valid, and therefore a safe path."""

    job_name: str
    namespace: str
    digest: str

    def __post_init__(self) -> None:
        pattern = rf"(?!\.+/){JOB_NAME_PATTERN}/({_NAMESPACE_PATTERN})/[0-9a-f]{{64}}"
        if not re.fullmatch(pattern, str(self)):
            raise MalformedError("that is not the name of a stored file")

    def __str__(self) -> str:
        return f"{self.job_name}/{self.namespace}/{self.digest}"

    @property
    def round_number(self) -> int | None:
        """The round whose updates the namespace holds, or None for another namespace."""
        return int(number) if (number := self.namespace.partition("-")[2]) else None


class BlobStore:
    """The blobs under `directory`, with one checkpoint per job."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._opened_at = directory, time.time()
        self._cached_updates: dict[str, deque[BlobKey]] = {}
        """Each job's large updates that may still be in the page cache, oldest first."""

    def add_blob(self, job_name: str, namespace: str, *chunks: BytesLike) -> str:
        """Store the concatenation of `chunks` and return its digest."""
        self.write_blob(key := BlobKey(job_name, namespace, compute_digest(*chunks)), chunks)
        return key.digest

    def write_blob(self, key: BlobKey, chunks: Iterable[BytesLike]) -> None:
        """Store `chunks` under `key` atomically. If the iterable raises, as `verify_stream` may, nothing is kept."""
        if key.round_number:
            self._evict_older_update(key.job_name, key.round_number)
        with open_atomic_writer(self.get_path(key)) as file:
            file.writelines(chunks)
            if key.round_number and file.tell() >= _MIN_MMAP_BYTES:
                self._cached_updates.setdefault(key.job_name, deque()).append(key)

    def read_blob(self, key: BlobKey, max_bytes: int) -> BytesLike | None:
        """Return the blob, or None if it is absent, corrupt or longer than `max_bytes`.

        A large blob is memory-mapped, so that the kernel can page it out.
        """
        try:
            with self.get_path(key).open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) > max_bytes:
                    return None
                is_large = size >= _MIN_MMAP_BYTES
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)) if is_large else file.read()
        except FileNotFoundError:
            return None
        return content if compute_digest(content) == key.digest else None

    def find_blob(self, key: BlobKey) -> Path | None:
        """Return the blob's path, or None if it is absent or corrupt."""
        try:
            with self.get_path(key).open("rb") as file:
                return self.get_path(key) if hashlib.file_digest(file, "sha256").hexdigest() == key.digest else None
        except FileNotFoundError:
            return None

    def has_blob(self, key: BlobKey) -> bool:
        """Return True if the blob's file exists. Its digest is not verified."""
        return self.get_path(key).exists()

    def get_checkpoint(self, job_name: str) -> int:
        """Return the round before which the organisation has cast all its votes and holds all blobs; 0 by default."""
        with suppress(FileNotFoundError, ValueError):
            return max(0, int((self._directory / job_name / _CHECKPOINT_FILE).read_bytes()))
        return 0

    def set_checkpoint(self, job_name: str, round_number: int) -> None:
        """Save the value that `get_checkpoint` returns."""
        write_atomically(self._directory / job_name / _CHECKPOINT_FILE, str(round_number))

    def delete_partial_files(self, job_name: str) -> None:
        """Delete the temporary files left by a process that was killed before this store was opened."""
        for partial_file in (self._directory / job_name).rglob(".*.partial"):
            with suppress(FileNotFoundError):
                if partial_file.stat().st_mtime < self._opened_at:
                    partial_file.unlink()

    def purge_pool(self, job_name: str) -> None:
        """Delete the job's pool and its keys."""
        self.clear_namespace(job_name, POOL)
        self.clear_namespace(job_name, KEYS)

    def clear_namespace(self, job_name: str, namespace: str) -> None:
        """Delete every blob in one namespace of the job."""
        if (directory := self._directory / job_name / namespace).exists():
            shutil.rmtree(directory)

    def get_path(self, key: BlobKey) -> Path:
        """Return the blob's path, whether or not it exists."""
        return self._directory / str(key)

    def _evict_older_update(self, job_name: str, round_number: int) -> None:
        """Drop one earlier round's update from the page cache. On a virtual machine, reusing pages is much faster."""
        with suppress(KeyError, IndexError, FileNotFoundError):
            if sys.platform == "linux" and (self._cached_updates[job_name][0].round_number or 0) < round_number:
                with self.get_path(self._cached_updates[job_name].popleft()).open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def verify_stream(chunks: Iterable[bytes], expected_digest: str, max_bytes: int) -> Iterator[bytes]:
    """Yield `chunks`. Raise MalformedError once they exceed `max_bytes`, or at the end if their digest differs."""
    hasher, size = hashlib.sha256(), 0
    for chunk in chunks:
        if (size := size + len(chunk)) > max_bytes:
            raise MalformedError(f"the file is longer than the job's limit of {max_bytes:,} bytes")
        hasher.update(chunk)
        yield chunk
    if hasher.hexdigest() != expected_digest:
        raise MalformedError("the file does not match its digest")
