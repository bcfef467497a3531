import csv
import io
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import fedloom_gateway
from tests.gateway.harness import XSS_PAYLOAD, read_json
from tests.network.helpers import wait_until

ADMIN_ONLY_READS = {
    "/api/log",
    "/api/log.csv",
    "/api/jobs/{job}/audit/bundle",
    "/api/jobs/{job}/rounds/{round}/own-metrics",
}


def get_status_code(client, method, path, **request):
    with client.stream(method, re.sub(r"\{\w+\}", "1", path.removeprefix("/api")), **request) as response:
        return response.status_code


def test_every_route_requires_its_role(server):
    paths = read_json(server.viewer.get("openapi.json"))["paths"]
    assert set(paths.pop("/api/health")) == {"get"} and paths.keys() > ADMIN_ONLY_READS
    wrong_token_client = server.create_client(server.tokens["admin"][:-1])
    for path, method, operation in ((p, m, o) for p, methods in paths.items() for m, o in methods.items()):
        assert (
            get_status_code(server.anonymous, method, path, content=b"{")
            == get_status_code(wrong_token_client, method, path)
            == 401
        ), path
        needs_admin = method != "get" or path in ADMIN_ONLY_READS
        auth_errors = (
            {401, 403} & {get_status_code(server.viewer, method, path)},
            {401, 403} & {get_status_code(server.admin, method, path)},
        )
        assert auth_errors == ({403} if needs_admin else set(), set()), path
        assert any("admin" in scheme["token"] for scheme in operation["security"]) == needs_admin, path


def test_anonymous_user_gets_only_health_and_static_files(server):
    assert wait_until(lambda: server.anonymous.get("health").json() == {"ledger": True, "store": True})
    index_page = server.anonymous.get(f"{server.url}/")
    assert "Org1" not in index_page.text and "default-src 'none'" in index_page.headers["content-security-policy"]
    for path in Path(fedloom_gateway.__file__).with_name("static").iterdir():
        assert server.anonymous.get(f"{server.url}/{path.name}").content == path.read_bytes()
    for path in ("/docs", "/redoc", "/openapi.json", "/%2e%2e/app.py", "//api/jobs"):
        assert server.anonymous.get(server.url + path).status_code == 404
    assert server.anonymous.get("me", params={"token": server.tokens["admin"]}).status_code == 401


def test_expired_or_revoked_token_gets_a_specific_error(server):
    tokens = server.gateway.tokens
    assert (
        "expired"
        in read_json(server.create_client(tokens.create_token("Old", "admin", 1e-9)[1]).get("me"), 401)["detail"]
    )
    clients = [server.create_client(tokens.create_token("Departed", role, 1)[1]) for role in ("admin", "viewer")]
    assert [read_json(client.get("me"))["role"] for client in clients] == ["admin", "viewer"]
    tokens.revoke_tokens("Departed")
    assert all("revoked" in read_json(client.get("me"), 401)["detail"] for client in clients)


def test_no_secret_is_on_disk_and_the_state_is_private(server):
    files = list(server.gateway.config.state_directory.rglob("*.db*"))
    assert not any(secret.encode() in path.read_bytes() for path in files for secret in server.tokens.values())
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", XSS_PAYLOAD, 'Two\nlines, "quoted"'])
def test_exported_log_escapes_formulas(server, text):
    job_name = server.propose_job(f"-1-{server.propose_job()}", purpose=text)
    server.post_action(job_name, "cancel", reason=text)
    *_, proposed, cancelled, exported = csv.DictReader(io.StringIO(server.admin.get("log.csv").text))
    assert proposed["subject"] == f"'{job_name}"
    assert proposed["detail"] == cancelled["detail"] == ("'" if text[0] in "=@" else "") + text
    assert (cancelled["person"], cancelled["action"], exported["action"]) == ("Ada", "cancel", "download log")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", cancelled["time"])


def test_action_is_refused_if_it_cannot_be_logged(server):
    job_name = server.propose_job()
    with closing(sqlite3.connect(server.gateway.config.state_directory / "log.db", isolation_level=None)) as database:
        database.execute("ALTER TABLE log RENAME TO renamed")
        try:
            assert "log.db" in server.post_action(job_name, "approve", 503, nodes=[])["detail"]
        finally:
            database.execute("ALTER TABLE renamed RENAME TO log")
    assert server.gateway.mirror.get_job(job_name).refresh_snapshot().record.approvals == {}
