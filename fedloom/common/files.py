"""Private and atomic file writes, and the directories that are bundled with Fedloom.

Create every file and directory through this module: it gives them modes 0600 and 0700 without changing the umask.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

PRIVATE_FILE_MODE = 0o600
PRIVATE_EXECUTABLE_MODE = PRIVATE_DIRECTORY_MODE = 0o700
PRIVATE_UMASK = 0o077
"""The umask of the `fedloom` command, and of child processes that create their own files."""

_PARTIAL_SUFFIX = ".partial"


def create_private_directory(path: Path) -> None:
    """Create `path` and its missing parents with mode 0700. A directory that exists keeps its mode."""
    try:
        path.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
    except FileNotFoundError:
        if path.parent == path:
            raise
        create_private_directory(path.parent)
        path.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)


def open_private_file(path: Path, mode: Literal["wb", "ab", "xb"] = "wb", *, executable: bool = False) -> BinaryIO:
    """Open `path` for writing, and create its missing parents. A new file has mode 0600, or 0700 if `executable`."""
    create_private_directory(path.parent)
    permissions = PRIVATE_EXECUTABLE_MODE if executable else PRIVATE_FILE_MODE
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))


def copy_private_file(source: Path, destination: Path, *, executable: bool = False) -> None:
    """Copy the content of `source` to the private file `destination`, which appears only when it is complete."""
    with source.open("rb") as source_file, open_atomic_writer(destination, executable=executable) as destination_file:
        shutil.copyfileobj(source_file, destination_file)


def restrict_permissions(directory: Path) -> None:
    """Remove all group and other permissions from `directory` and its contents, which a library has written."""
    for path in (directory, *directory.rglob("*")):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & PRIVATE_DIRECTORY_MODE)


@contextmanager
def open_atomic_writer(path: Path, *, executable: bool = False) -> Iterator[BinaryIO]:
    """Yield a private temporary file that replaces `path` when the block exits without an exception."""
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}")
    try:
        with open_private_file(partial_path, "xb", executable=executable) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            partial_path.unlink()


def write_atomically(path: Path, content: bytes | str, *, executable: bool = False) -> None:
    """Replace `path` with a private file that holds `content`, so that readers never see a partial file."""
    with open_atomic_writer(path, executable=executable) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed writer left in `directory`.

    Call it only while no other process writes there.
    """
    for partial_path in directory.glob(f".*{_PARTIAL_SUFFIX}"):
        partial_path.unlink()


def get_bundled_directory(name: str) -> Path:
    """Return the path of `chaincode`, `fabric-network` or `jobs`, in the installed wheel or else in the checkout."""
    package_directory = Path(__file__).parent
    installed = package_directory / "_bundled" / name
    return installed if installed.is_dir() else package_directory.parents[1] / name
