"""Installs the binaries of Fabric's official release for the current user."""

import hashlib
import platform
import re
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import create_private_directory, open_private_file
from fedloom.network.directories import lock_directory
from fedloom.network.fabric_release import (
    VERSION_ARGUMENTS,
    get_install_directory,
    get_pinned_version,
    validate_binaries,
)

RELEASES = "https://github.com/hyperledger/fabric/releases/download"
MAX_BYTES = 1 << 30
"""The maximum size of an archive, compressed or unpacked."""

_SYSTEMS = {"Linux": "linux", "Darwin": "darwin"}
_MACHINES = {"x86_64": "amd64", "aarch64": "arm64", "arm64": "arm64"}


@dataclass(frozen=True)
class Installation:
    """The result of `install_fabric`."""

    directory: Path
    sha256: str
    """The archive's SHA-256. Fabric publishes no checksum, so members compare this value with each other."""


def get_release_url() -> str:
    """Return the URL of the pinned release's archive for this operating system and architecture."""
    system, machine, version = platform.system(), platform.machine(), get_pinned_version()
    if system not in _SYSTEMS or machine not in _MACHINES:
        raise UserError(f"Fabric has no release for {system} on {machine}. Use `fedloom network up --embedded`.")
    return f"{RELEASES}/v{version}/hyperledger-fabric-{_SYSTEMS[system]}-{_MACHINES[machine]}-{version}.tar.gz"


def install_fabric(source: Path | str) -> Installation:
    """Install from the archive file or URL `source`. A previous installation is replaced only if the new one runs."""
    install_directory = get_install_directory()
    remedy = f"Use the official archive of Fabric {get_pinned_version()} for this machine."
    try:
        create_private_directory(install_directory.parent)
        with (
            lock_directory(install_directory.parent),
            TemporaryDirectory(dir=install_directory.parent) as staging_directory,
        ):
            archive = (
                source if isinstance(source, Path) else _download_archive(source, Path(staging_directory, "archive"))
            )
            unpacked_directory = Path(staging_directory, "bin")
            _unpack_binaries(archive, unpacked_directory)
            validate_binaries(
                {
                    name: str(unpacked_directory / name)
                    for name in VERSION_ARGUMENTS
                    if (unpacked_directory / name).exists()
                },
                remedy,
            )
            with archive.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if install_directory.exists():
                install_directory.rename(Path(staging_directory, "replaced"))
            unpacked_directory.rename(install_directory)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"{source} cannot be unpacked: {error}. {remedy}") from error
    except OSError as error:
        raise UserError(f"Cannot install {source} in {install_directory}: {error}. Fix that, and retry.") from error
    return Installation(install_directory, sha256)


def _download_archive(url: str, path: Path) -> Path:
    remedy = "Download it separately, and run `fedloom network install ARCHIVE`."
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response, open_private_file(path) as file:
            if not response.is_success:
                raise JobError(f"{url} returned HTTP status {response.status_code}. {remedy}")
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() > MAX_BYTES:
                    raise JobError(f"{url} sends more than {MAX_BYTES:,} bytes, the limit for a release. {remedy}")
    except httpx.HTTPError as error:
        raise JobError(f"Cannot download {url}: {error}. {remedy}") from error
    return path


def _unpack_binaries(path: Path, directory: Path) -> None:
    """Copy only the regular files of `bin/`, so that no entry can write outside `directory`."""
    create_private_directory(directory)
    total_bytes = 0
    with tarfile.open(path, "r:gz") as archive:
        for entry in archive:
            total_bytes += tarfile.BLOCKSIZE + entry.size
            if total_bytes > MAX_BYTES:
                raise tarfile.TarError(f"it holds more than {MAX_BYTES:,} bytes")
            match = re.fullmatch(r"(?:\./)?bin/([a-z]+)", entry.name)
            if match and entry.isfile() and (content := archive.extractfile(entry)):
                with open_private_file(directory / match[1], executable=True) as binary_file:
                    shutil.copyfileobj(content, binary_file)
