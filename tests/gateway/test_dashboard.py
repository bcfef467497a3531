from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from benchmarks.scripted_rounds import ScriptedParticipants
from fedloom.aggregation import AggregationReport
from fedloom.ledger.store.blob_store import MODELS
from fedloom.network import enrolment
from fedloom.tensors import weights
from tests.gateway.browser import CHROMIUM, launch_chromium, sign_in
from tests.gateway.harness import XSS_PAYLOAD, generate_name

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, servers):
    """A new page. On teardown, assert that it requested only gateway URLs and logged no policy violation or error."""
    with browser.new_context() as context:
        page, requested_urls, page_errors = context.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", page_errors.append)
        page.on("dialog", page_errors.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or page_errors.append(line.text))
        yield page
        assert page.title() != "hacked" and not page_errors
    assert all(
        url.removeprefix("blob:").startswith(tuple(f"{server.url}/" for server in servers)) for url in requested_urls
    )


def find_section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def click_button(scope, label):
    scope.get_by_role("button", name=label, exact=True).click()


def download_file(page, scope, label):
    with page.expect_download() as download:
        click_button(scope, label)
    return download.value.path().read_bytes()


def test_an_admin_sees_alpha_and_then_approves(page, servers):
    org1, org2, org3 = servers
    sign_in(page, org2, org2.tokens["admin"])
    expect(page.get_by_text("Live")).to_be_visible()
    job_name = org1.propose_job(f"--{generate_name()}", purpose=XSS_PAYLOAD, pool={"alpha": 0.2, "labels": True})
    expect(page.get_by_role("row", name=job_name)).to_contain_text(f"Awaits our answer{XSS_PAYLOAD}")
    page.get_by_role("link", name=job_name).click()
    expect(find_section(page, "What Org1 asks of us")).to_contain_text("Samples pooled, α20%")
    expect(find_section(page, "What Org1 asks of us")).to_contain_text("Labels pooledYes")

    click_button(page, "Approve…")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("α = 20%")
    click_button(dialog, "Approve")
    expect(dialog.get_by_role("alert")).to_contain_text("Choose either")
    dialog.get_by_label("node-2", exact=True).check()
    org3.post_action(job_name, "decline", reason=XSS_PAYLOAD)  # An event must not disturb the open form.
    expect(find_section(page, "Organisations")).to_contain_text(XSS_PAYLOAD)
    click_button(dialog, "Approve")
    click_button(page, "Start without the rest")
    click_button(dialog, "Vote to start")
    click_button(page, "Vote to cancel")
    dialog.get_by_label("Reason").fill("=1+1")
    click_button(dialog, "Vote to cancel")
    expect(page.get_by_role("row", name="Org2")).to_contain_text("approved1 of 1 node-2startcancel=1+1")

    page.get_by_role("link", name="Log").click()
    expect(page.get_by_role("row", name=f"Ada approve {job_name}")).to_contain_text("alpha 0.2; labels leave")
    assert b",'=1+1,done" in download_file(page, page, "Export as CSV")


def test_an_approver_sees_the_warnings_the_columns_and_the_settings_as_text(page, servers):
    features = {XSS_PAYLOAD: {"range": [0, 120]}, "\u202evih": {"categories": ["no", "yes"]}}
    table = {"label": {"column": "outcome", "categories": [0, 1]}, "features": features}
    job_name = servers[0].propose_job(
        purpose="Safe\u202e",
        data={"dataset": "table", "table": table},
        federation={"min_updates": 1, "deadline": 0.001},
    )
    sign_in(page, servers[1], servers[1].tokens["admin"], f"jobs/{job_name}")
    section = find_section(page, "What Org1 asks of us")
    expect(section.get_by_label("Warnings")).to_contain_text("A round can close with 1 of its 3 updates")
    for text in (
        "onerror=alert(1)>",
        r"'\u202evih'one of ['no', 'yes']",
        "batch_size64",
        "deadline0.001",
        "start'seed'",
    ):
        expect(section).to_contain_text(text)
    expect(page.locator(".purpose")).to_have_text(r"Safe\u202e")
    click_button(page, "Approve…")
    expect(page.get_by_role("dialog").get_by_label("Warnings")).to_contain_text("min_deadline")


def test_a_viewer_sees_who_was_rejected_and_downloads_the_model(page, server, trained_job):
    sign_in(page, server, server.tokens["viewer"], f"jobs/{trained_job}")
    expect(page.locator(".purpose")).to_have_text(XSS_PAYLOAD)
    expect(find_section(page, "Nodes").get_by_role("row", name="node-0")).to_contain_text("Rejected repeatedly")
    expect(find_section(page, "Who was rejected").get_by_role("row", name="node-0")).to_have_count(6)
    expect(find_section(page, "Who was rejected")).to_contain_text(
        server.gateway.mirror.get_job(trained_job).history.parameter_names[0]
    )
    expect(find_section(page, "Attestations").get_by_role("row", name="Org3")).to_contain_text("Org360")
    expect(find_section(page, "Pool").get_by_text("In", exact=True)).to_have_count(6)
    assert weights.from_bytes(download_file(page, page, "Download model"))
    expect(page.get_by_role("button", name="Run an audit").or_(page.get_by_role("link", name="Log"))).to_have_count(0)
    page.get_by_role("link", name="API").click()
    expect(page.locator("summary", has_text="POST /api/jobs/{job}/approve")).to_contain_text("admin")


def test_accuracy_updates_without_a_reload(page, server, embedded_network):
    with ExitStack() as stack:
        participants = ScriptedParticipants(embedded_network, job_name := server.propose_job(), stack)
        participants.start_job()
        sign_in(page, server, server.tokens["admin"], f"jobs/{job_name}")
        for round_number, expected_text in ((1, "Accuracy25.0%"), (2, "Accuracy50.0%")):
            expect(page.get_by_text(f"Round {round_number} is waiting for")).to_be_visible()
            report = AggregationReport(round_number=round_number, accepted=(0,))
            server.gateway.store.put_blob(job_name, MODELS, report.to_bytes())
            participants.commit_round(report, silent=[2], refused={1: XSS_PAYLOAD})
            participants.post_metrics(0, round_number, {"correct": [round_number], "total": [4]})
            expect(page.locator(".tiles").first).to_contain_text(expected_text)
    expect(page.locator(".chart circle")).to_have_count(2)
    expect(find_section(page, "Nodes").get_by_role("row", name="Org3")).to_contain_text("Silent")
    expect(find_section(page, "Who was rejected")).to_contain_text(XSS_PAYLOAD)


def test_admin_audits_and_issues_certificates_until_the_token_is_revoked(page, servers, trained_job, tmp_path):
    server = servers[1]  # No other test audits here, so "Verified" is this audit's.
    sign_in(page, server, "wrong", f"jobs/{trained_job}")
    expect(page.get_by_role("alert")).to_contain_text("unknown")
    token, secret = server.gateway.tokens.create_token(XSS_PAYLOAD, "admin", 1)
    sign_in(page, server, secret, f"jobs/{trained_job}")
    click_button(page, "Run an audit")
    expect(find_section(page, "Audit")).to_contain_text("Verified")
    assert trained_job.encode() in download_file(page, page, "Download report")

    page.get_by_role("link", name="Certificates").click()
    click_button(page, "Issue…")
    page.get_by_label("request").fill(enrolment.create_request(tmp_path, node_name := generate_name()))
    enrolment.accept_grant(
        tmp_path, enrolment.Grant.model_validate_json(download_file(page, page.get_by_role("dialog"), "Issue"))
    )
    expect(page.get_by_role("row", name=node_name)).to_contain_text("valid")
    server.gateway.tokens.revoke_tokens(token.id)
    expect(page.get_by_role("alert")).to_contain_text("revoked")
