"""An organisation's directory, which holds its keys and its servers' configuration and data."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.network.sites import Site

ORGANISATION_MANIFEST = "organisation.json"
RECONCILER_PROCESS = "steward"
"""The reconciler's process name and working directory."""
STATE_FILE = f"{RECONCILER_PROCESS}/state.txt"
"""Holds the status message of the reconciler's latest pass."""
ESTABLISHED_FILE = f"{RECONCILER_PROCESS}/established"
"""Exists once the organisation has been ready for the first time. Until then the aggregator is not started."""


@dataclass(frozen=True)
class OrganisationDirectory:
    """An organisation's directory, and the content of its manifest."""

    path: Path
    site: Site
    is_local: bool
    """Whether the organisation belongs to a local network, whose directory is then the parent of `path`."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the manifest in the directory `path`."""
        path = path.resolve()
        manifest_file = path / ORGANISATION_MANIFEST
        try:
            manifest = json.loads(manifest_file.read_bytes())
            return cls(path, Site.from_json(manifest["site"]), manifest["local"])
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"{path} is not an organisation directory. Pass one that `fedloom org init` created, or NET/Org1."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read {manifest_file} ({error}). Restore it from a backup.") from error

    def write_manifest(self) -> None:
        """Write the manifest."""
        manifest = {"site": self.site.to_json(), "local": self.is_local}
        write_atomically(self.path / ORGANISATION_MANIFEST, json.dumps(manifest, indent=2))

    @property
    def name(self) -> str:
        """The organisation's name, which is also its MSP id."""
        return self.site.name

    @property
    def admin_identity(self) -> Path:
        """The directory of the admin's identity, which founding or joining a consortium writes last."""
        identity_directory = self.path / "users/admin"
        if not (identity_directory / "connection.json").exists():
            raise UserError(f"{self.name} is not in a consortium yet. Run `fedloom org found` or `fedloom org join`.")
        return identity_directory

    @property
    def supervised_path(self) -> Path:
        """The directory of the supervisor that runs the organisation's processes."""
        return self.path.parent if self.is_local else self.path

    @property
    def up_command(self) -> str:
        """The shell command that starts the organisation."""
        return f"fedloom org up {shlex.quote(str(self.path))}"

    def read_text(self, relative_path: str) -> str:
        """Return the content of a text file in the directory."""
        return (self.path / relative_path).read_text()

    def get_process_name(self, subdirectory: str) -> str:
        """Return the supervisor's name for the process whose working directory is `subdirectory`."""
        return f"{self.name}/{subdirectory}" if self.is_local else subdirectory

    def require_own_host(self) -> None:
        """Raise `UserError` if the organisation belongs to a local network."""
        if self.is_local:
            raise UserError(
                f"{self.path} is part of a local network, with fixed members. Use `fedloom network` on its parent."
            )
