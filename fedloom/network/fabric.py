"""The configuration files and process specs of an organisation's peers and orderers, and Fabric's tools."""

import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedloom.common.errors import JobError
from fedloom.common.files import get_bundled_directory, write_atomically
from fedloom.network.bundles import OrganisationBundle
from fedloom.network.fabric_release import FabricBinaries
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.processes import ProcessSpec, get_clean_environment
from fedloom.network.sites import ServerRole

_TOOL_TIMEOUT_SECONDS = 30
ENVIRONMENT = {
    "FABRIC_CFG_PATH": ".",
    # These loggers warn about routine events: every refused call, closed stream and reconnection attempt.
    "FABRIC_LOGGING_SPEC": "warning:grpc,gateway,common.deliver,orderer.common.broadcast,peer.blocksprovider=error",
    "FABRIC_LOGGING_FORMAT": "%{time:2006-01-02 15:04:05.000} %{level:.4s} [%{module}] %{message}",
    "no_proxy": "*",
    "NO_PROXY": "*",
}


def configure_servers(organisation_directory: OrganisationDirectory) -> None:
    """Write each peer's and orderer's MSP and configuration. All paths are relative, so the directory can be moved."""
    template_directory, bundle = (
        get_bundled_directory("fabric-network"),
        OrganisationBundle.from_directory(organisation_directory),
    )
    for server in organisation_directory.site.servers:
        directory = organisation_directory.path / server.name
        write_msp(directory, bundle)
        write_atomically(directory / "msp/signcerts/cert.pem", (directory / "cert.pem").read_bytes())
        write_atomically(directory / "msp/keystore/key.pem", (directory / "key.pem").read_bytes())
        config_name = "core.yaml" if server.role == "peer" else "orderer.yaml"
        render_template(config_name, directory, server=server, interface=organisation_directory.site.interface)
        if server.role == "peer":
            for script in (template_directory / "builder/bin").iterdir():
                script_copy = directory / script.relative_to(template_directory)
                write_atomically(script_copy, script.read_bytes(), executable=True)


def build_process_specs(organisation_directory: OrganisationDirectory, binaries: FabricBinaries) -> list[ProcessSpec]:
    """Return the specs of the organisation's orderers, then of its peers."""
    commands: dict[ServerRole, list[str]] = {
        "orderer": [binaries["orderer"]],
        "peer": [binaries["peer"], "node", "start"],
    }
    return [
        ProcessSpec(organisation_directory.get_process_name(server.name), command, ENVIRONMENT)
        for role, command in commands.items()
        for server in organisation_directory.site.get_servers(role)
    ]


def render_template(name: str, directory: Path, **values: object) -> None:
    """Render `fabric-network/<name>.j2` with `values` into the file `name` in `directory`."""
    write_atomically(directory / name, _load_templates().get_template(f"{name}.j2").render(**values))


def write_msp(directory: Path, bundle: OrganisationBundle) -> None:
    """Write the root certificates of `bundle` into `directory/msp`, in Fabric's MSP layout."""
    write_atomically(directory / "msp/config.yaml", (get_bundled_directory("fabric-network") / "msp.yaml").read_bytes())
    write_atomically(directory / "msp/cacerts/cert.pem", bundle.root)
    write_atomically(directory / "msp/tlscacerts/cert.pem", bundle.tls_root)


def run_tool(executable: str, arguments: Sequence[str], directory: Path) -> str:
    """Run a Fabric tool in `directory` and return its output. A failure or a timeout raises `JobError`."""
    try:
        result = subprocess.run(
            [executable, *arguments],
            cwd=directory,
            env=get_clean_environment() | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TOOL_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise JobError(f"{executable} timed out after {_TOOL_TIMEOUT_SECONDS} s in {directory}") from error
    if result.returncode:
        raise JobError(f"{executable} failed in {directory}: {result.stdout.strip()[-500:]}")
    return result.stdout


@cache
def _load_templates() -> Environment:
    return Environment(
        loader=FileSystemLoader(get_bundled_directory("fabric-network")), undefined=StrictUndefined, trim_blocks=True
    )
