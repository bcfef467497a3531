"""Builds the chaincode binary, and the spec of the process that serves it."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import PRIVATE_UMASK, create_private_directory, get_bundled_directory
from fedloom.network.directories import get_cache_directory, lock_directory
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.processes import ProcessSpec
from fedloom.network.sites import Server


def build_binary(source: Path | None = None) -> Path:
    """Return the cached binary of the Go module `source` (by default the bundled chaincode), building it if absent.

    The file name is the chaincode version, a digest of the source. Go is needed only on a cache miss.
    """
    source = source or get_bundled_directory("chaincode")
    if not (source / "go.mod").is_file():
        raise UserError(f"{source} has no go.mod. Pass the directory of the chaincode's Go module.")
    binary = get_cache_directory() / "chaincode" / _compute_source_digest(source)
    if binary.exists():
        return binary
    go_executable = shutil.which("go")
    if go_executable is None:
        raise UserError(
            "The chaincode must be built once, but there is no Go toolchain on PATH. Install Go from https://go.dev/dl."
        )
    create_private_directory(binary.parent)
    with lock_directory(binary.parent):
        if not binary.exists():
            partial_binary = binary.with_suffix(".partial")
            partial_binary.unlink(missing_ok=True)
            result = subprocess.run(
                [go_executable, "build", "-buildvcs=false", "-o", partial_binary, "."],
                cwd=source,
                env=os.environ | {"GOWORK": "off"},
                capture_output=True,
                text=True,
                umask=PRIVATE_UMASK,
            )
            if result.returncode:
                raise JobError(f"Go could not build the chaincode in {source}:\n{result.stderr.strip()}")
            partial_binary.replace(binary)
    return binary


def build_process_spec(
    organisation_directory: OrganisationDirectory, server: Server, binary: str, chaincode_id: str
) -> ProcessSpec:
    """Return the spec that runs `binary` as an external chaincode server at the address of `server`."""
    environment = {
        "CHAINCODE_ADDRESS": server.address,
        "CHAINCODE_ID": chaincode_id,
        "CHAINCODE_TLS_CERT": "tls-cert.pem",
        "CHAINCODE_TLS_KEY": "tls-key.pem",
        "CHAINCODE_TLS_CLIENT_CA": "../operator-ca/cert.pem",
    }
    return ProcessSpec(organisation_directory.get_process_name(server.name), [binary], environment)


def _compute_source_digest(source: Path) -> str:
    hasher = hashlib.sha256()
    for path in sorted(source.rglob("*")):
        if path.suffix in (".go", ".mod", ".sum") and not path.name.endswith("_test.go"):
            hasher.update(os.fsencode(path.relative_to(source)) + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()[:16]
