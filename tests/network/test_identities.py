"""The identities that a local network issues."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.x509.oid import NameOID
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.common.errors import UserError
from fedloom.ledger.profile import Profile
from fedloom.network import identities, local_embedded
from fedloom.network.local_layout import Network


@pytest.fixture(scope="module")
def stopped_network(tmp_path_factory):
    """An embedded network with its keys and configuration, which was never started."""
    network = Network.from_ports(tmp_path_factory.mktemp("keys"), "embedded", range(1, 100))
    for organisation_directory in network.organisation_directories:
        identities.create_organisation_keys(organisation_directory)
    local_embedded.configure_network(network)
    return network


def load_certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


@pytest.mark.parametrize(
    ("role", "units"), [("admin", ["admin"]), ("aggregator", ["client", "aggregator"]), ("node", ["client", "node"])]
)
def test_certificate_has_one_role_and_is_issued_by_its_own_organisation(stopped_network, role, units):
    directory = stopped_network.identity("Org2", role, role)
    signing, tls = load_certificate(directory / "cert.pem"), load_certificate(directory / "tls-cert.pem")
    signing.verify_directly_issued_by(load_certificate(stopped_network.directory / "Org2/ca/cert.pem"))
    tls.verify_directly_issued_by(load_certificate(stopped_network.directory / "Org2/tls-ca/cert.pem"))
    assert tls.subject == signing.subject
    assert [
        attribute.value for attribute in signing.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    ] == units
    connection = Profile.load(directory).connection
    assert (connection.role, connection.peers) == (role, stopped_network.get_peer_addresses("Org2"))
    assert tuple(connection.tls_roots) == stopped_network.organisations


def test_concurrent_callers_get_the_same_identity(stopped_network):
    with ThreadPoolExecutor(8) as executor:
        profiles = list(
            executor.map(lambda _: Profile.load(stopped_network.identity("Org1", "node", "raced")), range(8))
        )
    assert len({profile.key for profile in profiles}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Org9", "node", "a"), "no organisation 'Org9'"),
        (("Org1", "peer", "a"), "no role 'peer'"),
        (("Org1", "node", "admin"), "already has the role admin"),
        (("Org1", "node", "../ca"), "not a valid identity name"),
        (("Org1", "node", "n" * 65), "not a valid identity name"),
    ],
)
def test_invalid_identity_request_is_rejected(stopped_network, arguments, message):
    with pytest.raises(UserError, match=message):
        stopped_network.identity(*arguments)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(name=st.text("a1._-/ \n\0é", max_size=4))
def test_name_is_rejected_or_becomes_both_directory_name_and_common_name(stopped_network, name):
    try:
        directory = stopped_network.identity("Org3", "node", name)
    except UserError as error:
        assert "not a valid identity name" in str(error)
    else:
        assert directory.resolve().parent == stopped_network.directory / "Org3/users"
        assert (
            load_certificate(directory / "cert.pem").subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value
            == name
        )


def test_every_private_key_is_owner_only_and_stored_by_one_organisation(network):
    key_owners = {}
    for path in network.directory.rglob("*.pem"):
        if b"PRIVATE KEY" in (content := path.read_bytes()):
            assert path.stat().st_mode & 0o777 == 0o600
            key_owners.setdefault(content, set()).add(path.relative_to(network.directory).parts[0])
    assert set(map(frozenset, key_owners.values())) == {frozenset([name]) for name in network.organisations}
