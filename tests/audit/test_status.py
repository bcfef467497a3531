"""An audit is verified only with all of its evidence and an independent majority, and every output says which."""

import json

import pytest
from typer.testing import CliRunner

from fedloom.audit import Audit, read_roots, report_page, verify
from fedloom.common.errors import JobError
from fedloom.common.reasons import Reason, ReasonCode, encode_reason
from fedloom.ledger.channel_config import compute_config_update, sign_update
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.network import running
from fedloom.network.admin_client import AdminClient
from fedloom_cli.main import app
from tests.audit.scripted import create_scripted_job, load_signer
from tests.audit.test_consortium_changes import remove_org3


def audit_job(job) -> Audit:
    return verify(job.export_bundle(), roots=read_roots([job.network.directory]), head=job.export_summary.head)


def start_training(job):
    job.start_job()
    job.attest_start()
    return job


def exclude_on_one_refusal(job, client_index, closed_by=()):
    """Finish a round in which Org1 refuses `client_index`, Org2 permits it, and Org3 casts no ballot."""
    job.cast_ballot("Org1", {client_index: encode_reason(Reason(ReasonCode.UNREADABLE_SHARE))}, closed_by)
    job.cast_ballot("Org2", closed_by=closed_by)
    for aggregator in job.get_quorum_contracts():
        aggregator.vote_freeze(job.round_number, ballots=job.quorum)
    del job.updates[client_index]
    job.attest_round(frozen_by=job.quorum)


@pytest.mark.parametrize(
    ("case", "status", "expected_text"),
    [
        ("complete", "verified", "Org3 signed another result"),
        ("no roots", "incomplete", "Pass them with --roots"),
        ("running", "incomplete", "Export and audit the job again once it has ended."),
        ("truncated", "failed", "Failed. A check failed"),
    ],
)
def test_every_output_of_the_command_has_the_status(reference, tmp_path, case, status, expected_text):
    roots = ["--roots", reference.network.directory]
    arguments = {
        "complete": [reference.bundle, *roots],
        "no roots": [reference.bundle],
        "running": [reference.partial_bundle, *roots, "--head", reference.partial_head],
        "truncated": [reference.partial_bundle, *roots],
    }[case]

    def run_audit(*options):
        return CliRunner().invoke(app, ["audit", *map(str, arguments), "--report", str(tmp_path / "r.html"), *options])

    text, strict = run_audit(), run_audit("--json", "--require-verified")
    audit, page = json.loads(strict.stdout), (tmp_path / "r.html").read_text()
    assert text.stdout.startswith(f"Audit of job {reference.job.name}: {status}\n")
    assert f"{reference.job.name}: {status}</h1>" in page
    assert all(expected_text in output and "passed" not in output for output in (text.stdout, page))
    assert (audit["status"], audit["passed"]) == (status, status != "failed")
    assert len(audit["missing"]) == (status == "incomplete")
    assert (text.exit_code, strict.exit_code) == (status == "failed", status != "verified")
    assert status == "verified" or isinstance(strict.exception, JobError)


@pytest.mark.parametrize(
    ("organisations", "expected_text"),
    [(("Org1",), "only Org1, which decided alone"), (("Org1", "Org2"), "only Org1 and Org2, so either could veto")],
)
def test_a_job_that_invites_fewer_than_three_is_incomplete(reference, job_factory, organisations, expected_text):
    job = start_training(job_factory(reference.network, organisations=organisations))
    job.run_rounds()
    audit = audit_job(job)
    (missing,) = audit.missing
    assert audit.status == "incomplete" and expected_text in missing
    assert "1 of the 1 org" not in report_page(audit)


def test_rounds_after_a_departure_are_named_with_their_one_sided_exclusions(reference, job_factory):
    job = start_training(job_factory(reference.network, rounds=3))
    job.run_rounds()
    job.submit_updates()
    job.get_contract("Org3").leave_job("we are done")
    job.permit_updates()
    job.attest_round()
    job.submit_updates([0, 1])
    job.vote_close()
    exclude_on_one_refusal(job, 1, closed_by=job.quorum)
    audit = audit_job(job)
    assert audit.status == "incomplete"
    assert audit.missing[0].startswith("An independent majority in rounds 2, 3. Without Org3, only 2 of the 3")
    exclusions = {name: activity.one_sided_exclusions for name, activity in audit.organisations.items()}
    assert (exclusions["Org1"].keys(), exclusions["Org1"][1].first, exclusions["Org2"]) == ({1}, [3], {})
    assert (
        "Updates that Org1 refused were excluded, though no quorum refused them: client 1 in round 3." in audit.findings
    )
    assert "<td>Org1</td><td>node of Org2</td>" in report_page(audit)
    assert list(audit.contributors[1].rejections) == [f"Refused by Org1: {Reason(ReasonCode.UNREADABLE_SHARE)}"]
    assert next(iter(audit.contributors[0].rejections)).startswith("Not used: the model is unchanged")


def test_rounds_after_a_removal_from_a_fabric_consortium_are_incomplete(needs_fabric, tmp_path):
    """It needs a Fabric network of its own: the embedded ledger cannot remove a member."""
    with running(tmp_path / "net", embedded=False) as network, create_scripted_job(network, tmp_path, rounds=2) as job:
        start_training(job).run_rounds()
        job.submit_updates()
        with AdminClient(network.get_organisation_directory("Org1")) as admin:
            config = admin.get_channel_config(MAIN_CHANNEL)
            update = compute_config_update(MAIN_CHANNEL, config, remove_org3(config, network))
            signers = [load_signer(network.identity(name, "admin", "admin"), name) for name in job.quorum]
            admin.update_channel_config(MAIN_CHANNEL, config, update, [sign_update(update, key) for key in signers])
        job.permit_updates()
        job.attest_round()
        (missing,) = audit_job(job).missing
    assert missing.startswith("An independent majority in round 2. Without Org3,")


def test_a_job_that_the_third_organisation_declined_is_incomplete(job_factory):
    job = job_factory(federation={"min_updates": 2})
    job.propose_job()
    job.get_contract("Org3").decline_job("no")
    for admin in job.get_quorum_contracts("admin"):
        admin.approve_job(["node"])
        admin.vote_start()
    job.get_contract().start_job()
    job.attest_start(next_selected=[0, 1])
    job.run_rounds()
    audit = audit_job(job)
    (missing,) = audit.missing
    assert missing.startswith("An independent majority in round 1. Without Org3,")
    assert "Org1 entered 1 of the 2 nodes: half or more." in audit.findings


def test_a_job_whose_approvals_enter_one_organisations_nodes_is_verified_with_findings(job_factory):
    job = job_factory(federation={"min_updates": 1})
    job.propose_job()
    for organisation in job.organisations:
        job.get_contract(organisation).approve_job(["node"] if organisation == "Org1" else [])
    job.get_contract().start_job()
    job.attest_start(next_selected=[0])
    job.run_rounds()
    audit = audit_job(job)
    assert (audit.status, audit.findings[0]) == ("verified", "Org1 entered every node.")


def test_a_veto_while_the_third_member_is_down_is_incomplete(job_factory):
    job = start_training(job_factory())
    job.submit_updates()
    exclude_on_one_refusal(job, 1)
    assert audit_job(job).missing == [
        "A majority for the exclusions of round 1. The refusal of Org1 alone removed an update."
    ]


def test_a_model_that_moved_on_the_proposers_update_alone_is_incomplete(reference, job_factory):
    federation = {"min_updates": 1, "deadline": 0.001}
    job = start_training(job_factory(reference.network, rules_version=1, rounds=2, federation=federation))
    for _ in range(2):
        job.submit_updates([0])
        job.vote_close()
        job.permit_updates(closed_by=job.quorum)
        job.attest_round()
    audit = audit_job(job)
    assert audit.missing == ["A second organisation's updates in rounds 1, 2. All that were permitted came from Org1."]
    assert audit.findings == ["In rounds 1, 2 the model moved on the updates of Org1 alone."]


def test_a_majority_of_the_declared_samples_is_a_finding(job_factory):
    job = start_training(job_factory(rules_version=1, federation={"weighting": "samples"}))
    job.run_rounds(refused={0: "unavailable"})  # Org2 declares 11 samples, and Org3 12.
    audit = audit_job(job)
    assert (audit.status, audit.findings) == ("verified", ["In round 1 the model moved mostly on the updates of Org3."])


def test_a_round_with_too_few_permits_is_reported_as_unchanged(job_factory):
    job = start_training(job_factory())
    job.run_rounds(refused=dict.fromkeys((1, 2), "unavailable"))
    audit = audit_job(job)
    (finding,) = audit.findings
    assert audit.status == "verified" and finding.startswith("The model was left unchanged in round 1.")


def test_one_dishonest_member_cannot_lower_the_status(reference, job_factory):
    job = start_training(job_factory(reference.network, rounds=2, federation={"min_updates": 2}))
    job.get_contract("Org3").vote_cancel("to spoil it")
    job.submit_updates()
    job.cast_ballot("Org3", refused=dict.fromkeys(range(3), "\x1b[2J{0}"))
    job.permit_updates()
    job.attest_round(dissenter="Org3")
    job.get_contract("Org3", "aggregator").confirm_discard(1, job.quorum)
    job.submit_updates([0, 1])  # Org3 withholds its update, ballot and attestation.
    job.vote_close()
    job.permit_updates(closed_by=job.quorum)
    job.attest_round()
    audit = audit_job(job)
    assert (audit.status, audit.recomputed, len(audit.findings)) == ("verified", 2, 2)
    assert audit.summary.startswith("Verified, with 2 findings.")


@pytest.mark.parametrize(
    ("start", "expected_text"),
    [("seed", "That the seed gives"), ("uploaded", "uploaded it as a checkpoint"), (None, "The job does not say")],
)
def test_the_starting_model_is_not_proved(job_factory, start, expected_text):
    job = job_factory(rules_version=(rules_version := 2 if start else 1))
    job.job_spec = job.job_spec.model_copy(update={"start": start}).with_rules_version(rules_version)
    start_training(job).run_rounds()
    audit = audit_job(job)
    assert audit.status == "verified" and expected_text in " ".join(audit.unproved)
    assert ("rebuilding it from the seed" in " ".join(audit.proved)) == (start == "seed")


def test_the_size_of_the_result_does_not_grow_with_the_rounds(job_factory):
    job, sizes = start_training(job_factory(rounds=20)), []
    for round_count in (13, 4):
        for _ in range(round_count):
            job.submit_updates()
            exclude_on_one_refusal(job, 1)
        audit = audit_job(job)
        sizes.append(len(audit.model_dump_json(include={"missing", "findings", "organisations", "contributors"})))
    assert sizes[0] == sizes[1] and "17 rounds (1, 2, 3," in audit.missing[0]
