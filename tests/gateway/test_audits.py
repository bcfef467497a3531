"""An audit's status in the REST response, the report, `fedloom jobs audit` and the dashboard."""

import io
import json
import zipfile
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from fedloom.common.errors import JobError
from fedloom.common.files import write_atomically
from tests.gateway.browser import CHROMIUM, launch_chromium, sign_in
from tests.gateway.harness import GatewayServer, read_json, write_config
from tests.gateway.test_commands import run_jobs_command
from tests.network.helpers import wait_until
from tests.release import golden


@pytest.fixture
def server_without_roots(embedded_network, server, trained_job, tmp_path):
    """A second gateway of Org1, whose configuration has no `home`."""
    with ExitStack() as stack:
        config_path = write_config(embedded_network, "Org1", tmp_path, store=server.gateway.config.store)
        second_server = GatewayServer(config_path, stack)
        wait_until(lambda: second_server.viewer.get(f"jobs/{trained_job}").is_success)
        yield second_server


def store_released_audit(server, job_name, **overrides):
    """Write an audit's state as the release's gateway stored it."""
    audit = golden.load_expected("audits")["default"] | overrides
    state = {"state": "passed" if audit["passed"] else "failed", "ended": "2027-01-01T00:00:00Z", "audit": audit}
    write_atomically(server.gateway.config.state_directory / "audits" / job_name / "state.json", json.dumps(state))


def test_a_gateway_verifies_an_honest_job_and_exports_no_metrics(server, trained_job):
    response = json.loads(run_jobs_command(server, "audit", trained_job, "--json", "--require-verified"))
    assert (response["state"], response["status"], response["audit"]["missing"]) == ("passed", "verified", [])
    bundle = zipfile.ZipFile(io.BytesIO(server.admin.get(f"jobs/{trained_job}/audit/bundle").content))
    model_files = [name for name in bundle.namelist() if name.startswith("models/") and not name.endswith("/")]
    assert len(model_files) <= 2 * (response["audit"]["rounds"] + 1)  # Two for each round, and for the start.


def test_a_gateway_without_roots_says_what_is_missing(server_without_roots, trained_job):
    output = run_jobs_command(server_without_roots, "audit", trained_job)
    assert "Status: Incomplete" in output and "A gateway needs `home`" in output and "passed" not in output
    with pytest.raises(JobError, match="incomplete, and --require-verified is set"):
        run_jobs_command(server_without_roots, "audit", trained_job, "--require-verified")
    assert server_without_roots.gateway.action_log.list_entries(0, 1)[0].detail == "incomplete"


def test_an_audit_that_the_release_stored_is_shown_as_incomplete(server_without_roots, trained_job):
    store_released_audit(server_without_roots, trained_job)
    response = read_json(server_without_roots.viewer.get(f"jobs/{trained_job}/audit"))
    assert (response["status"], response["audit"]["recomputed"]) == ("incomplete", 3)
    report = server_without_roots.viewer.get(f"jobs/{trained_job}/audit/report").text
    assert ": incomplete</h1>" in report and "Run the audit again." in report


@pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH")
def test_the_dashboard_shows_an_incomplete_and_a_failed_audit(server_without_roots, trained_job):
    with launch_chromium() as browser:
        page = browser.new_page()
        store_released_audit(server_without_roots, trained_job, findings=["Org3 <b>dissented</b>."])
        sign_in(page, server_without_roots, server_without_roots.tokens["viewer"], f"jobs/{trained_job}")
        card = page.locator("section", has=page.get_by_role("heading", name="Audit"))
        expect(card.locator(".badge")).to_have_text("Incomplete", timeout=60_000)
        assert all(text in card.inner_text() for text in ("Missing", "Run the audit again.", "Org3 <b>dissented"))
        store_released_audit(server_without_roots, trained_job, passed=False, failure="Round 2: wrong.")
        page.reload()
        expect(card.locator(".badge")).to_have_text("Failed", timeout=60_000)
        assert "Missing" not in card.inner_text()
