"""The gateway's configuration file. `docs/gateway.md` describes its keys."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from fedloom.common import plugins
from fedloom.common.addresses import is_loopback, split_address
from fedloom.common.config import Settings, read_toml, validate_settings
from fedloom.job.fields import Address, FunctionReference
from fedloom.job.source import LocalPath


class TlsConfig(Settings):
    """The PEM files with which the gateway serves HTTPS."""

    certificate: LocalPath
    key: LocalPath


class GatewayConfig(Settings):
    """The contents of `gateway.toml`."""

    identity: LocalPath
    state_directory: LocalPath = Field(alias="folder")
    store: Address
    listen: Address = "127.0.0.1:8440"
    organisation_directory: LocalPath | None = Field(default=None, alias="home")
    """The organisation's directory, which holds its certificate authority."""
    tls: TlsConfig | None = None
    models: dict[str, FunctionReference] = Field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read and validate the file at `path`. Its modules are imported from its directory or the working one."""
        plugins.add_import_directory(path.parent)
        return validate_settings(cls, read_toml(path), str(path), context=path.parent)

    @model_validator(mode="after")
    def _require_tls_unless_loopback(self) -> Self:
        if not self.tls and not is_loopback(split_address(self.listen)[0]):
            raise ValueError(
                f"listen is {self.listen}, which other machines could reach without encryption. "
                "Listen on 127.0.0.1, or add [tls] with a certificate and a key."
            )
        return self
