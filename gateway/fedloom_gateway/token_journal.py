"""A copy of the revoked tokens' fingerprints outside the gateway's state directory, so a restore of that keeps it."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedloom.common.files import open_private_file

_FILE_NAME = "revoked-tokens.txt"


class TokenJournal:
    """An append-only file in the gateway's identity directory, with one fingerprint on each line."""

    def __init__(self, identity_directory: Path) -> None:
        self._path = identity_directory / _FILE_NAME

    def read_fingerprints(self) -> set[str]:
        """Return the fingerprints. A file that cannot be read has none."""
        try:
            return set(self._path.read_text(errors="replace").split())
        except OSError:
            return set()

    def append_fingerprints(self, fingerprints: Iterable[str]) -> None:
        """Append `fingerprints`, creating the file. A failure is ignored: the ledger then has the only other copy."""
        if not self._path.parent.is_dir():
            return
        try:
            with open_private_file(self._path, "ab") as file:
                file.write("".join(f"\n{fingerprint}" for fingerprint in fingerprints).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            return

    def read_version(self) -> str | None:
        """Return the file's inode number and change time, which no copy of it has, or None if it does not exist."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return f"{status.st_ino}:{status.st_ctime_ns}"
