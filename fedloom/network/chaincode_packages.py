"""The chaincode versions that an organisation has staged, and their Fabric packages.

An organisation has two chaincode server slots, so a new version starts beside the committed one.
"""

import io
import json
import tarfile
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.common.files import copy_private_file, write_atomically
from fedloom.ledger.profile import CHAINCODE
from fedloom.network import chaincode
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.processes import ProcessSpec
from fedloom.network.sites import Server

_PACKAGE_FILE, _VERSION_FILE, _DESIRED_VERSION_FILE = "package.tar.gz", "version", "wanted-chaincode"


@dataclass(frozen=True)
class ChaincodePackage:
    """A chaincode-as-a-service package, and the server that it points to."""

    server: Server
    content: bytes
    """The archive that the organisation's peers install. It holds no code, only the server's connection details."""

    @property
    def id(self) -> str:
        """Fabric's package id: the label and the SHA-256 of `content`."""
        return f"{CHAINCODE}:{sha256(self.content).hexdigest()}"


def load_staged_packages(organisation_directory: OrganisationDirectory) -> dict[str, ChaincodePackage]:
    """Return the staged packages by chaincode version."""
    return {
        (directory / _VERSION_FILE).read_text(): ChaincodePackage(server, (directory / _PACKAGE_FILE).read_bytes())
        for server in organisation_directory.site.get_servers("chaincode")
        if ((directory := organisation_directory.path / server.name) / _VERSION_FILE).exists()
    }


def read_desired_version(organisation_directory: OrganisationDirectory) -> str:
    """Return the chaincode version that the organisation approves."""
    return organisation_directory.read_text(_DESIRED_VERSION_FILE)


def stage_binary(
    organisation_directory: OrganisationDirectory, binary: Path, committed_versions: Collection[str] = ()
) -> None:
    """Copy `binary` into a slot that holds none of `committed_versions`, and record it as the desired version."""
    packages = load_staged_packages(organisation_directory)
    if binary.name not in packages:
        occupied_servers = [package.server for version, package in packages.items() if version in committed_versions]
        server = next(
            (
                candidate
                for candidate in organisation_directory.site.get_servers("chaincode")
                if candidate not in occupied_servers
            ),
            None,
        )
        if server is None:
            raise UserError("A previous upgrade is committed on one channel only. Retry once it is committed on both.")
        directory = organisation_directory.path / server.name
        for stale_file in (directory / _VERSION_FILE, directory / CHAINCODE):
            stale_file.unlink(missing_ok=True)
        copy_private_file(binary, directory / CHAINCODE, executable=True)
        write_atomically(directory / _PACKAGE_FILE, _build_package(organisation_directory, server, binary.name))
        write_atomically(directory / _VERSION_FILE, binary.name)
    write_atomically(organisation_directory.path / _DESIRED_VERSION_FILE, binary.name)


def build_process_specs(organisation_directory: OrganisationDirectory) -> list[ProcessSpec]:
    """Return the spec of each staged version's chaincode server."""
    return [
        chaincode.build_process_spec(organisation_directory, package.server, f"./{CHAINCODE}", package.id)
        for package in load_staged_packages(organisation_directory).values()
    ]


def _build_package(organisation_directory: OrganisationDirectory, server: Server, version: str) -> bytes:
    connection = {
        "address": server.address,
        "dial_timeout": "2s",
        "tls_required": True,
        "client_auth_required": True,
        "client_key": organisation_directory.read_text("operator/tls-key.pem"),
        "client_cert": organisation_directory.read_text("operator/tls-cert.pem"),
        "root_cert": organisation_directory.read_text("tls-ca/cert.pem"),
    }
    code_archive = _build_archive({"connection.json": json.dumps(connection).encode(), _VERSION_FILE: version.encode()})
    return _build_archive(
        {"metadata.json": json.dumps({"type": "ccaas", "label": CHAINCODE}).encode(), "code.tar.gz": code_archive}
    )


def _build_archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o600
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
