"""The consortium file, which lists the organisations and their addresses, and each organisation's public bundle."""

import re
from ipaddress import IPv4Address
from itertools import combinations
from pathlib import Path
from typing import Annotated, ClassVar, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.x509.oid import NameOID
from pydantic import AfterValidator, Field, model_validator

from fedloom.common.config import Settings, read_toml, validate_settings
from fedloom.common.errors import UserError
from fedloom.ledger.channel import get_subject_attributes
from fedloom.network.exchange import ExchangeFile, compute_fingerprint
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.sites import PORTS_PER_SITE, Site

MIN_ORGANISATIONS, MAX_ORGANISATIONS = 3, 32
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,31}", name):
        raise ValueError(
            f"{name[:100]!r} is not a valid organisation name. Use a letter, then up to 31 letters, digits and '-'."
        )
    return name


def _validate_host(value: str) -> str:
    host = value.strip().lower()
    try:
        if re.fullmatch(r"[0-9.]+", host):
            is_valid = not IPv4Address(host).is_unspecified
        else:
            is_valid = len(host) < 254 and bool(re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", host))
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{value[:100]!r} is not a valid host. Use a DNS name or IPv4 address that others can reach, with no port."
        )
    return host


class OrganisationAddress(Settings):
    """One `[[organisation]]` table of the consortium file."""

    name: Annotated[str, AfterValidator(_validate_name)]
    host: Annotated[str, AfterValidator(_validate_host)]
    port: Annotated[int, Field(ge=1024, le=65536 - PORTS_PER_SITE)] = 7050

    @property
    def site(self) -> Site:
        """The site at this address, with the default number of peers and orderers."""
        return Site(self.name, self.host, self.port)


class Consortium(Settings):
    """The consortium file. Names are unique regardless of case, and port ranges on one host do not overlap."""

    organisation: tuple[OrganisationAddress, ...]

    @model_validator(mode="after")
    def _validate_organisations(self) -> Self:
        if not MIN_ORGANISATIONS <= len(self.organisation) <= MAX_ORGANISATIONS:
            raise ValueError(
                f"it has {len(self.organisation)} [[organisation]] tables. "
                f"List from {MIN_ORGANISATIONS} to {MAX_ORGANISATIONS}."
            )
        for first, second in combinations(self.organisation, 2):
            if first.name.lower() == second.name.lower():
                raise ValueError(f"{first.name} is listed twice. Give each organisation a unique name.")
            if first.host == second.host and abs(first.port - second.port) < PORTS_PER_SITE:
                raise ValueError(
                    f"{first.name} and {second.name} share a host. Set their ports at least {PORTS_PER_SITE} apart."
                )
        return self

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read and validate the TOML file `path`."""
        return validate_settings(cls, read_toml(path), str(path))

    def get_site(self, name: str) -> Site:
        """Return the site of the organisation `name`, or raise `UserError` if it is not listed."""
        sites = {address.name: address.site for address in self.organisation}
        if name not in sites:
            raise UserError(f"The consortium file does not list {name!r}. Add it, or use one of {', '.join(sites)}.")
        return sites[name]


class OrganisationBundle(OrganisationAddress, ExchangeFile):
    """An organisation's address and PEM certificates: all that other members need. It contains no private key."""

    file_description: ClassVar[str] = "bundle"

    root: str
    """The root certificate of the signing CA."""
    tls_root: str
    """The root certificate of the TLS CA."""
    orderers: Annotated[tuple[str, ...], Field(max_length=2)]
    """The TLS certificate of each orderer."""

    @model_validator(mode="after")
    def _validate_certificates(self) -> Self:
        issuer_pairs = [(self.root, self.root), *((pem, self.tls_root) for pem in (self.tls_root, *self.orderers))]
        try:
            for pem, root in issuer_pairs:
                (certificate,), (issuer,) = (x509.load_pem_x509_certificates(text.encode()) for text in (pem, root))
                certificate.verify_directly_issued_by(issuer)
                if get_subject_attributes(certificate, NameOID.ORGANIZATION_NAME) != [self.name]:
                    raise ValueError
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            raise ValueError(f"its certificates are invalid, or not {self.name}'s. Ask for another copy.") from None
        return self

    @classmethod
    def from_directory(cls, organisation_directory: OrganisationDirectory) -> Self:
        """Build the bundle from the certificates in `organisation_directory`."""
        site, read_text = organisation_directory.site, organisation_directory.read_text
        return cls(
            name=site.name,
            host=site.host,
            port=site.port,
            root=read_text("ca/cert.pem"),
            tls_root=read_text("tls-ca/cert.pem"),
            orderers=tuple(read_text(f"{orderer.name}/tls-cert.pem") for orderer in site.get_servers("orderer")),
        )

    @property
    def site(self) -> Site:
        """The site at this address, with one orderer for each orderer certificate."""
        return Site(self.name, self.host, self.port, orderer_count=len(self.orderers))

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the bundle's canonical JSON."""
        return compute_fingerprint(self.model_dump_json().encode())
