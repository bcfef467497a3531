import pytest

from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.profile import Profile
from fedloom.network import enrolment
from tests.gateway.harness import generate_name, read_json


def test_node_certificate_is_issued_renewed_and_revoked(servers, tmp_path):
    server, node_name, job_name = servers[2], generate_name(), servers[0].propose_job()

    def get_certificate():
        certificates = read_json(server.viewer.get("certificates", params={"limit": 100}))["items"]
        return next(item for item in certificates if item["name"] == node_name)

    assert (
        "not a node's certificate request"
        in read_json(server.admin.post("certificates", json={"request": "Hello"}), 422)["detail"]
    )
    read_json(
        server.admin.post("certificates", json={"request": enrolment.create_request(tmp_path, node_name), "days": 2}),
        201,
    )
    issued = get_certificate()
    enrolment.accept_grant(
        tmp_path, enrolment.Grant(**read_json(server.admin.post(f"certificates/{node_name}/renew", json={})))
    )
    assert get_certificate()["expires"] > issued["expires"]
    with Client(Profile.load(tmp_path)) as client:
        assert Contract(client, job_name).get_job().proposer == "Org1"
        assert server.admin.post(f"certificates/{node_name}/revoke").status_code == 204
        with pytest.raises(LedgerError):
            Contract(client, job_name).get_job()
    assert get_certificate()["state"] == "revoked"
    server.post_action(job_name, "approve", 422, nodes=[node_name])
    assert server.read_log(node_name) == [
        ("Ada", f"{verb} certificate", "done") for verb in ("issue", "renew", "revoke")
    ]
