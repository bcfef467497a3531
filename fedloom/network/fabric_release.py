"""Locates the Fabric binaries, and checks that they belong to the pinned release series."""

import re
import shutil
import subprocess
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.common.files import get_bundled_directory
from fedloom.network.directories import get_data_directory

# The required binaries, each with the argument that makes it print its version. osnadmin has none.
VERSION_ARGUMENTS = {"peer": "version", "orderer": "version", "configtxgen": "-version", "osnadmin": None}
_REMEDY = "Run `fedloom network install`, or use the embedded ledger (`fedloom network up --embedded`)."

FabricBinaries = dict[str, str]
"""The absolute path of each binary, by name."""


def get_pinned_version() -> str:
    """Return the Fabric version in `fabric-network/VERSION`."""
    return (get_bundled_directory("fabric-network") / "VERSION").read_text().strip()


def get_install_directory() -> Path:
    """Return the directory that `fedloom network install` writes."""
    return get_data_directory() / "fabric"


def is_fabric_installed() -> bool:
    """Return whether Fabric is installed. A wrong version or a partial installation raises `UserError` instead."""
    binaries = _locate_binaries()
    if binaries:
        validate_binaries(binaries, _REMEDY)
    return bool(binaries)


def require_fabric_binaries() -> FabricBinaries:
    """Return the validated binaries, or raise `UserError` if Fabric is not installed."""
    binaries = _locate_binaries()
    if not binaries:
        raise UserError(f"Hyperledger Fabric is neither installed nor on PATH. {_REMEDY}")
    validate_binaries(binaries, _REMEDY)
    return binaries


def validate_binaries(binaries: FabricBinaries, remedy: str) -> None:
    """Raise `UserError`, ending in `remedy`, unless `binaries` is complete and of the pinned release series."""
    series = get_pinned_version().rpartition(".")[0]
    for name, path in binaries.items():
        argument = VERSION_ARGUMENTS[name]
        if argument and not (version := _read_version(path, argument)).startswith(f"{series}."):
            raise UserError(f"Fedloom needs Fabric {series}.x, but the version of {path} is {version}. {remedy}")
    if missing_names := [name for name in VERSION_ARGUMENTS if name not in binaries]:
        raise UserError(f"Fabric is incomplete: it lacks {', '.join(missing_names)}. {remedy}")


def _locate_binaries() -> FabricBinaries:
    """The install directory takes precedence, so that `fedloom network install` overrides a wrong version on PATH."""
    install_directory = get_install_directory()
    paths = {
        name: shutil.which(install_directory / name if install_directory.is_dir() else name)
        for name in VERSION_ARGUMENTS
    }
    return {name: str(Path(path).absolute()) for name, path in paths.items() if path}


def _read_version(path: str, argument: str) -> str:
    try:
        output = subprocess.run([path, argument], stdin=subprocess.DEVNULL, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown, as it does not run on this machine ({error})"
    match = re.search(rb"Version: v?([\w.-]+)", output)
    return match[1].decode() if match else "unknown"
