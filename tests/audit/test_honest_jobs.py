"""The bundles of jobs that follow the rules pass the audit, which reports what happened in them."""

import json
import subprocess
import sys
import tracemalloc

import pytest

from fedloom.audit import export, report_page, verify
from fedloom.common.errors import UserError
from fedloom.ledger.errors import InvalidCommit
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.ledger.store.blob_store import get_updates_namespace
from fedloom.network import running
from fedloom.tensors import weights
from tests.audit.scripted import POOL_KEY, POOL_SAMPLES, create_scripted_job


def contains_text(sentences, text):
    return any(text in sentence for sentence in sentences)


def test_an_honest_job_passes_and_the_audit_counts_each_participants_actions(reference):
    audit = verify(reference.bundle, roots=reference.roots)
    assert audit.failure is None
    assert (audit.ending, audit.rounds, audit.recomputed) == ("rounds", 2, 2)
    assert (audit.model, audit.pool) == (reference.job.model_digest, weights.compute_digest(POOL_SAMPLES))
    counts = [(node.submitted, node.accepted, node.samples, node.pool_samples) for node in audit.contributors.values()]
    assert counts == [(2, 2, 10, 5), (2, 2, 11, 0), (2, 1, 12, 0)]
    ((reason, rounds),) = audit.contributors[2].rejections.items()
    assert (reason, rounds.first) == ("Refused by Org1, Org2: it fails <b>the</b> accuracy test", [1])
    assert audit.findings == ["Org3 signed another result than the quorum in round 2."]
    assert contains_text(audit.unproved, "are votes")
    assert contains_text(audit.unproved, "one operator") == (reference.network.kind == "embedded")
    assert not contains_text(audit.unproved, "fingerprint")


def test_without_roots_it_names_the_fingerprint_that_it_trusted(reference):
    audit = verify(reference.bundle)
    assert audit.passed
    assert contains_text(audit.unproved, verify(reference.bundle, roots=reference.roots).fingerprint)


def test_a_running_job_passes_only_with_a_head(reference):
    assert "it may be truncated: it stops after round 1" in verify(reference.partial_bundle).failure
    audit = verify(reference.partial_bundle, head=reference.partial_head)
    assert (audit.failure, audit.ending, audit.rounds) == (None, "", 1)
    assert contains_text(audit.unproved, "still running")
    assert "The head: no block has" in verify(reference.partial_bundle, head=reference.job.export_summary.head).failure


def test_a_bundle_links_to_the_store_and_holds_no_samples_keys_or_refused_updates(reference):
    files = [path for path in reference.bundle.rglob("*") if path.is_file()]
    assert not [path for path in files if POOL_SAMPLES in path.read_bytes() or POOL_KEY in path.read_bytes()]
    assert [len(list((reference.bundle / "updates" / name).iterdir())) for name in "12"] == [2, 3]
    assert all(path.stat().st_nlink > 1 for path in files if len(path.name) == 64)
    assert reference.bundle.stat().st_mode & 0o077 == 0


def test_the_report_is_self_contained_and_escapes_text(embedded_reference):
    page = report_page(verify(embedded_reference.bundle))
    assert "Find &lt;script&gt;faults" in page
    assert "it fails &lt;b&gt;the" in page
    assert not any(text in page for text in ("<script", "src=", "href=", "url("))


def test_the_command_needs_no_torch_go_or_socket(reference, tmp_path):
    guard = (
        "import sys; sys.modules['torch'] = sys.modules['web3'] = None\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'subprocess.Popen') and sys.exit(event))\n"
        "from fedloom_cli.main import main; main()"
    )
    arguments = [
        "audit",
        reference.bundle,
        "--roots",
        reference.network.directory,
        "--report",
        tmp_path / "r.html",
        "--json",
    ]
    completed = subprocess.run([sys.executable, "-c", guard, *arguments], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert json.loads(completed.stdout)["model"] == reference.job.model_digest
    assert ": verified" in (tmp_path / "r.html").read_text()


def test_only_an_admin_exports_and_only_over_a_bundle(job_factory, tmp_path):
    job = job_factory()
    job.propose_job()
    with pytest.raises(UserError, match="admin's identity"):
        export(job.get_contract(role="aggregator"), tmp_path / "audit", [job.blob_store])
    with pytest.raises(UserError, match="something other than a bundle"):
        job.export_bundle("store")
    assert "may be truncated" in verify(job.export_bundle()).failure
    for organisation in ("Org2", "Org3"):
        job.get_contract(organisation).decline_job("half a character: \ud800")
    audit = verify(job.export_bundle())
    assert (audit.failure, audit.ending, audit.acts[-1].reason) == (None, "abandoned", "half a character: \ufffd")
    assert "Declined: half" in report_page(audit)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audit", "store"]


def test_deadlines_freezes_returns_and_departures_pass(job_factory):
    job = job_factory(rounds=5, target_accuracy=0.9)
    job.start_job()
    job.attest_start()
    job.submit_updates([0, 1])
    job.vote_close()
    job.permit_updates(closed_by=job.quorum)
    job.attest_round()
    job.submit_updates([0, 1])  # Client 2 is no longer awaited.
    job.permit_updates()
    job.attest_round()
    job.get_contract("Org3", "node").report_available(3, job.quorum)
    job.submit_updates()
    job.get_contract("Org3").leave_job("we are done")
    job.cast_ballot("Org1", refused={1: "unavailable"})
    job.cast_ballot("Org2")
    for aggregator in job.get_quorum_contracts():
        aggregator.vote_freeze(3, ballots=job.quorum)
    del job.updates[1]
    job.attest_round(frozen_by=job.quorum, target_reached=True)
    audit = verify(job.export_bundle())
    assert (audit.failure, audit.ending, audit.recomputed) == (None, "target", 3)
    assert [(node.submitted, node.accepted) for node in audit.contributors.values()] == [(3, 3), (3, 2), (1, 1)]


def test_a_submission_that_conflicts_with_the_close_is_in_a_block_but_does_not_count(job_factory):
    job = job_factory()
    job.start_job()
    job.attest_start()
    job.submit_updates([0, 1])
    arguments = {"job": job.name, "round": 1, "basis": job.quorum, "samples": 1}
    arguments["digest"] = weights.compute_digest(b"late")
    late = job.get_contract("Org3", "node").client.propose(MAIN_CHANNEL, "Submit", json.dumps(arguments)).endorse()
    job.vote_close()
    with pytest.raises(InvalidCommit, match="MVCC_READ_CONFLICT"):
        late.commit()
    job.permit_updates(closed_by=job.quorum)
    job.attest_round()
    audit = verify(job.export_bundle())
    assert (audit.failure, audit.contributors[2].submitted) == (None, 0)


def test_jobs_with_the_same_digests_on_one_channel_are_distinguished(job_factory):
    first, second = job_factory(rounds=3), job_factory(rounds=3)
    for job in (first, second):
        job.start_job()
        job.attest_start()
    first.run_rounds(refused=dict.fromkeys(range(3), "no"))  # The model stays unchanged.
    for admin in second.get_quorum_contracts("admin"):
        admin.vote_cancel("enough")
    audit = verify(second.export_bundle())
    assert (audit.failure, audit.ending, audit.rounds) == (None, "cancelled", 0)
    assert "A trained model. The job ended before its first round." in audit.missing
    audit = verify(first.export_bundle(), head=first.export_summary.head)
    assert (audit.failure, audit.ending, audit.recomputed, audit.model) == (None, "", 1, second.model_digest)


@pytest.mark.parametrize(
    ("keep_rounds", "has_receipt", "is_allowed"),
    [(1, True, True), (1, False, False), (2, True, False), (None, True, False)],
)
def test_deleted_updates_need_keep_rounds_and_a_receipt(job_factory, keep_rounds, has_receipt, is_allowed):
    job = job_factory(rounds=2, federation={"keep_rounds": keep_rounds})
    job.start_job()
    job.attest_start()
    job.run_rounds(2)
    if has_receipt:
        job.get_contract("Org1", "aggregator").confirm_discard(1, job.quorum)
    job.blob_store.clear_namespace(job.name, get_updates_namespace(1))
    audit = verify(job.export_bundle())
    assert job.export_summary.missing_file_count == (0 if has_receipt else 3)
    if is_allowed:
        assert (audit.failure, audit.rounds, audit.recomputed) == (None, 2, 1)
        assert contains_text(audit.unproved, "The computation of round 1.")
        assert contains_text(audit.missing, "The updates of round 1, which were deleted")
    else:
        assert audit.failure.startswith("Round 1, the update of client 0") and "is missing" in audit.failure


def test_memory_does_not_grow_with_the_rounds(tmp_path):
    def measure_peak_memory(bundle, head):
        tracemalloc.start()
        try:
            assert verify(bundle, head=head).passed
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with (
        running(tmp_path / "net", embedded=True) as network,
        create_scripted_job(network, tmp_path, ("Org1",), rounds=50) as job,
    ):
        job.start_job()
        job.attest_start()
        job.run_rounds(5)
        short = job.export_bundle("short"), job.export_summary.head
        job.run_rounds(45)
        long = job.export_bundle("long"), job.export_summary.head
    # The first run fills caches, and any one run may catch Python enlarging its table of interned names.
    before, after = (min(measure_peak_memory(*arguments) for _ in range(2)) for arguments in (short, long))
    assert after < before + 80_000, "the 45 further rounds have over 400,000 bytes of blocks"
