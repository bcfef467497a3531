"""The default configuration and the process specs of an organisation's aggregator, gateway and reconciler."""

import sys
from dataclasses import replace
from pathlib import Path

import tomli_w

from fedloom.common.config import read_toml
from fedloom.common.files import write_atomically
from fedloom.network import processes
from fedloom.network.organisation_layout import RECONCILER_PROCESS, OrganisationDirectory
from fedloom.network.ports import HOST
from fedloom.network.processes import ProcessSpec
from fedloom.network.startup_monitor import StartupMonitor

_RESTART_INTERVAL_SECONDS = 5
_AGGREGATOR_MODULE = "fedloom_aggregator"
_GATEWAY_MODULE = "fedloom_gateway"
_RECONCILER_MODULE = "fedloom.network.reconciler"
_RENAMED_MODULES = {
    "aggregator": _AGGREGATOR_MODULE,
    "gateway": _GATEWAY_MODULE,
    "fedloom.network.steward": _RECONCILER_MODULE,
}
"""The current name of each module that the plan file of an earlier release may name."""


def write_default_configs(organisation_directory: OrganisationDirectory) -> None:
    """Write `aggregator.toml` and `gateway.toml`, unless they exist: the operator may have edited them."""
    site = organisation_directory.site
    configs = {
        "aggregator": {
            "identity": "../users/aggregator",
            "folder": "../store",
            "listen": f"{site.interface}:{site.store_port}",
        },
        "gateway": {
            "identity": "../users/admin",
            "home": "..",
            "folder": ".",
            "listen": f"{HOST}:{site.gateway_port}",
            "store": f"{HOST}:{site.store_port}",
        },
    }
    for name, config in configs.items():
        if not (path := organisation_directory.path / name / f"{name}.toml").exists():
            write_atomically(path, tomli_w.dumps(config))


def build_aggregator_spec(organisation_directory: OrganisationDirectory) -> ProcessSpec:
    """Return the spec of the organisation's long-running aggregator."""
    name = organisation_directory.get_process_name("aggregator")
    return ProcessSpec(name, _build_command(_AGGREGATOR_MODULE, "aggregator.toml"), {}, _RESTART_INTERVAL_SECONDS)


def build_gateway_spec(organisation_directory: OrganisationDirectory) -> ProcessSpec:
    """Return the spec of the organisation's gateway. In a local network, the supervisor opens its port."""
    name = organisation_directory.get_process_name("gateway")
    port = organisation_directory.site.gateway_port if organisation_directory.is_local else None
    return ProcessSpec(name, _build_command(_GATEWAY_MODULE, "gateway.toml"), {}, _RESTART_INTERVAL_SECONDS, port)


def build_reconciler_spec() -> ProcessSpec:
    """Return the spec of the reconciler, which only an organisation on its own host runs."""
    return ProcessSpec(RECONCILER_PROCESS, _build_command(_RECONCILER_MODULE), {})


def migrate_plan(directory: Path) -> None:
    """Restart those services of the running supervisor of `directory` whose planned module has been renamed.

    A supervisor that was started before Fedloom was upgraded could otherwise never restart them.
    """
    migrated_specs = []
    for spec in processes.read_plan(directory):
        match spec.command:
            case [_, "-P", "-m", module, *arguments] if module in _RENAMED_MODULES:
                migrated_specs.append(replace(spec, command=_build_command(_RENAMED_MODULES[module], *arguments)))
    if migrated_specs:
        StartupMonitor(directory).start_processes(migrated_specs)


def read_gateway_url(organisation_directory: OrganisationDirectory) -> str:
    """Return the gateway's URL according to `gateway.toml`."""
    config = read_toml(organisation_directory.path / "gateway/gateway.toml")
    return f"{'https' if 'tls' in config else 'http'}://{config.get('listen')}"


def _build_command(module: str, *arguments: str) -> list[str]:
    """-P prevents a file in the working directory from shadowing `module`."""
    return [sys.executable, "-P", "-m", module, *arguments]
