"""Routes for node certificates. A node's private keys never leave it: it sends a request and gets a public grant."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import Field

from fedloom.common.errors import UserError
from fedloom.network import node_certificates
from fedloom.network.enrolment import Grant
from fedloom.network.node_certificates import NodeCertificate
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom_gateway.auth import AdminUser
from fedloom_gateway.context import CurrentGateway, Gateway
from fedloom_gateway.errors import ConflictError
from fedloom_gateway.schemas import NAME_PATTERN, Page, PaginationQuery, RequestModel

router = APIRouter(tags=["Certificates"])

NodeName = Annotated[str, Path(alias="node", pattern=NAME_PATTERN)]


class ValidityBody(RequestModel):
    """The validity period of a new certificate."""

    days: Annotated[int, Field(ge=1, le=3650)] = 365


class IssueBody(ValidityBody):
    """A validity period, and the text that `fedloom cert request` wrote on the node's machine."""

    request: Annotated[str, Field(max_length=16_384)]


class CertificatePage(Page[NodeCertificate]):
    """A page of certificates. Unless `from_ledger`, the ledger was unreachable, and they may be out of date."""

    is_from_ledger: bool = Field(alias="from_ledger")


@router.get("/certificates")
def list_certificates(gateway: CurrentGateway, pagination: PaginationQuery) -> CertificatePage:
    """List the latest certificate of each of our nodes."""
    listing = node_certificates.list_certificates(_load_organisation_directory(gateway))
    items = pagination.slice_items(listing.certificates)
    return CertificatePage(items=items, total=len(listing.certificates), is_from_ledger=listing.is_from_ledger)


@router.post("/certificates", status_code=201)
def issue_certificate(admin: AdminUser, gateway: CurrentGateway, body: IssueBody) -> Grant:
    """Issue a certificate for a node's request. The node runs `fedloom cert accept` on the grant."""
    with admin.record_action("issue certificate", "", f"{body.days} days") as action:
        grant = node_certificates.issue_certificate(_load_organisation_directory(gateway), body.request, body.days)
        action.subject = grant.connection.name
    return grant


@router.post("/certificates/{node}/renew")
def renew_certificate(admin: AdminUser, gateway: CurrentGateway, node_name: NodeName, body: ValidityBody) -> Grant:
    """Issue a new certificate for the node's existing keys."""
    with admin.record_action("renew certificate", node_name, f"{body.days} days"):
        return node_certificates.renew_certificate(_load_organisation_directory(gateway), node_name, body.days)


@router.post("/certificates/{node}/revoke", status_code=204)
def revoke_certificate(admin: AdminUser, gateway: CurrentGateway, node_name: NodeName) -> None:
    """Revoke the node's certificate, so that the ledger and the stores refuse the node from now on.

    While the ledger is down, the status is 503. The revocation is then pending, and is retried automatically.
    """
    with admin.record_action("revoke certificate", node_name) as action:
        if failed_peers := node_certificates.revoke_certificate(_load_organisation_directory(gateway), node_name):
            action.detail = f"An open event stream at {', '.join(failed_peers)} ends when that peer is restarted."


def require_certificates(gateway: Gateway, node_names: Iterable[str]) -> None:
    """Raise `UserError` if the gateway manages certificates and one of `node_names` has no valid one.

    An approval is final, so a mistyped name would leave its client index unused for the whole job.
    """
    if gateway.config.organisation_directory:
        certificates = node_certificates.list_certificates(_load_organisation_directory(gateway)).certificates
        valid_names = {certificate.name for certificate in certificates if certificate.state == "valid"}
        if invalid_names := [name for name in node_names if name not in valid_names]:
            raise UserError(
                f"{gateway.organisation} has no valid certificate for {invalid_names[0]}. "
                "Correct the name, or issue a certificate."
            )


def _load_organisation_directory(gateway: Gateway) -> OrganisationDirectory:
    if not gateway.config.organisation_directory:
        raise ConflictError("This gateway does not manage certificates. Set `home` in its configuration.")
    return OrganisationDirectory.from_path(gateway.config.organisation_directory)
