"""User identities whose keys are generated and stored in the organisation directory, as in a local network."""

from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.ledger.profile import Profile, Role
from fedloom.network import enrolment, identities, node_certificates
from fedloom.network.directories import lock_directory
from fedloom.network.organisation_layout import OrganisationDirectory


def get_or_create_identity(organisation_directory: OrganisationDirectory, role: Role, name: str) -> Path:
    """Return the identity directory of the user `name`, issuing the identity if it is absent. It must have `role`."""
    if role not in identities.ORGANISATIONAL_UNITS:
        raise UserError(f"There is no role {role!r}. Use {', '.join(identities.ORGANISATIONAL_UNITS)}.")
    directory = organisation_directory.path / "users" / enrolment.validate_identity_name(name)
    with lock_directory(organisation_directory.admin_identity.parent):
        if not (directory / "connection.json").exists():
            if role == "node":
                request = enrolment.create_request(directory, name)
                grant = node_certificates.issue_local_certificate(organisation_directory, request)
                enrolment.accept_grant(directory, grant)
            else:
                tls_roots = Profile.load(organisation_directory.admin_identity).connection.tls_roots
                identities.enrol_identity(organisation_directory, role, name, tls_roots)
    existing_role = Profile.load(directory).connection.role
    if existing_role != role:
        raise UserError(
            f"{organisation_directory.name}'s {name!r} already has the role {existing_role}. "
            f"Give this {role} another name."
        )
    return directory
