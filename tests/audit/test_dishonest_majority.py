"""Two of three organisations sign, on a real ledger, a result that violates the rules."""

import numpy as np
import pytest

from fedloom.audit import verify
from fedloom.tensors import weights
from tests.audit.bundle_editing import sign_manifest

UNKNOWN_DIGEST = weights.compute_digest(b"anything")


@pytest.fixture
def job(job_factory):
    job = job_factory()
    job.start_job()
    job.attest_start()
    return job


def get_failure(job):
    return verify(job.export_bundle(), head=job.export_summary.head).failure


def test_a_round_that_leaves_a_permitted_update_out(reference, job_factory):
    job = job_factory(reference.network, rounds=2)
    job.start_job()
    job.attest_start()
    job.run_rounds()
    job.submit_updates()
    job.permit_updates()
    job.attest_round(updates={index: job.updates[index] for index in (0, 1)})
    assert job.get_contract().get_status().job.termination_reason == "rounds"
    assert get_failure(job).startswith(f"Round 2: Org1, Org2 signed the model {job.model_digest}, but the rules give ")


def test_a_model_that_no_store_holds(job):
    job.run_rounds(model_digest=UNKNOWN_DIGEST)
    assert get_failure(job).startswith(f"Round 1: Org1, Org2 signed the model {UNKNOWN_DIGEST}, but")
    assert job.export_summary.missing_file_count == 1


def test_a_false_report_with_the_correct_model(job):
    job.run_rounds(report_digest=job.store_blob(b'{"round": 1, "rejected": {"2": "we dislike it"}}'))
    assert get_failure(job).startswith("Round 1: Org1, Org2 signed another aggregation report")


def test_a_permit_for_an_update_that_is_not_finite(job):
    job.submit_updates(scale=np.nan)
    job.permit_updates()
    job.attest_round(updates={})
    assert get_failure(job).startswith(
        "Round 1, the update of client 0: a quorum permitted it, but tensor weight holds NaN"
    )


def test_a_client_excluded_from_a_round_without_sampling(job_factory):
    job = job_factory()
    job.start_job()
    job.attest_start(next_selected=[0, 1])
    assert get_failure(job) == "Round 0: its quorum selected clients [0, 1], but sampling gives [0, 1, 2]."


def test_a_client_forced_into_a_sampled_round_is_reported(job_factory):
    job = job_factory(federation={"sampled_share": 0.6}, attack={"clients": [2]}, seed=1)
    job.start_job()
    job.attest_start()
    job.run_rounds()
    audit = verify(job.export_bundle())
    assert audit.status == "incomplete"
    assert audit.missing[-1].startswith("The sampled clients of round 1, some of which the quorum replaced.")
    assert audit.findings[0].startswith(
        "In round 1 the quorum departed from the job's client sampling, in favour of clients 2."
    )


def test_a_defence_that_names_code_is_never_imported(job_factory):
    job = job_factory()
    job.start_job(settings=job.job_spec.model_dump_json().replace('"name":"none"', '"name":"this:defence"'))
    (other_job := job_factory()).propose_job()
    sign_manifest(bundle := other_job.export_bundle(), job.network, job=job.name)  # `export` refuses such a job spec.
    assert "Org1's Propose: The defence this:defence cannot run" in verify(bundle).failure


class TestWithPeersThatEndorseAnything:
    def forge_attestations(self, job, organisations=("Org1", "Org2"), extra_arguments=None, **stored_overrides):
        """Sign round 1's correct attestation, and have the peers store it with `stored_overrides`."""
        attestation = job.compute_attestation()
        outcome = {
            "previous": attestation["previous_model_digest"],
            "permitted": attestation["permitted"],
            "model": attestation["model_digest"],
            "verdicts": attestation["report_digest"],
            "next": attestation["next_selected"],
        }
        for name in organisations:
            writes = {f"attestation/{{}}/1/{name}": {"pool": ""} | outcome | stored_overrides}
            job.forge_call(name, "aggregator", "Attest", writes, round=1, **outcome, **extra_arguments or {})

    def test_a_start_without_an_approval(self, job_factory):
        job = job_factory()
        job.propose_job()
        for admin in job.get_quorum_contracts("admin"):
            admin.approve_job(["node"])
        job.forge_call("Org1", "admin", "Start", {"lineup/{}": {}})
        assert "Org1's Start: Org3 had not approved the job" in get_failure(job)

    def test_an_approval_in_anothers_name(self, job_factory):
        job = job_factory()
        job.propose_job()
        job.forge_call("Org1", "admin", "Approve", {"approval/{}/Org3": []})
        assert "Org1's Approve: the peers recorded it under other keys" in get_failure(job)

    def test_an_approval_by_a_node(self, job_factory):
        job = job_factory()
        job.propose_job()
        job.forge_call("Org3", "node", "Approve", {"approval/{}/Org3": []})
        assert "Org3's Approve: its caller's role is node" in get_failure(job)

    def test_a_write_that_is_signed_for_another_job(self, job):
        job.forge_call("Org1", "admin", "Cancel", {"cancel/{}/Org1": ""}, job="other")
        assert "was signed for another" in get_failure(job)

    def test_a_close_without_a_quorum(self, job):
        job.submit_updates([0, 1])
        for name in job.quorum:
            job.forge_call(name, "aggregator", "Permit", {f"ballot/{{}}/1/{name}": {"refused": {}}}, round=1)
        job.attest_round()
        assert get_failure(job) == "Round 1: it was validated without clients [2], and no quorum had voted to close it."

    def test_a_result_from_other_updates_than_the_ballots_permit(self, job):
        job.submit_updates()
        job.permit_updates()
        del job.updates[2]
        self.forge_attestations(job)
        assert get_failure(job).startswith("Round 1: its quorum used the updates of clients [0, 1], but the ballots")

    def test_a_result_before_the_ballots_have_decided(self, job):
        job.submit_updates()
        job.cast_ballot("Org1")
        self.forge_attestations(job)
        assert get_failure(job) == "Round 1: the ballots had not decided on client 0."

    def test_a_state_that_names_another_model_than_was_signed(self, job):
        job.submit_updates()
        job.permit_updates()
        self.forge_attestations(job, model=UNKNOWN_DIGEST)
        assert "Org1's Attest of round 1: the peers recorded something else" in get_failure(job)

    def test_arguments_that_the_chaincode_ignores_are_ignored(self, job):
        job.submit_updates()
        job.permit_updates()
        self.forge_attestations(job, extra_arguments={"pool_digest": UNKNOWN_DIGEST})
        audit = verify(job.export_bundle())
        assert (audit.failure, audit.recomputed) == (None, 1)

    def test_one_organisation_that_attests_twice(self, job):
        job.submit_updates()
        job.permit_updates()
        self.forge_attestations(job, ("Org1", "Org1"))
        assert "Org1's Attest of round 1: it replaces what was already on the ledger" in get_failure(job)
