import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fabric_protos.peer.transaction_pb2 import TxValidationCode

from fedloom.ledger.errors import InvalidCommit, LedgerError, Refused, Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.ledger.transaction import MAX_CALL_BYTES, Transaction
from tests.ledger.calls import (
    ORGANISATIONS,
    build_proposal,
    endorse_proposal,
    generate_job_name,
    get_validation_codes,
    invoke_contract,
    propose_job,
    query_contract,
    read_blocks,
    retry_on_error,
)


def list_jobs_by_page(client, limit=100):
    pages = [query_contract(client, "Jobs", bookmark="", limit=limit)]
    while pages[-1]["bookmark"]:
        pages.append(query_contract(client, "Jobs", bookmark=pages[-1]["bookmark"], limit=limit))
    assert all(len(page["jobs"]) == limit for page in pages[:-1])
    return [job_name for page in pages for job_name in page["jobs"]]


def test_a_query_sees_the_commit_before_it(admin):
    for _ in range(5):
        job_name, commit = propose_job(admin, purpose="100% ünïcode\n")
        assert query_contract(admin, "Job", job=job_name)["proposal"]["purpose"] == "100% ünïcode\n"
        assert commit.transaction_id.encode() in admin.block(MAIN_CHANNEL, commit.block_number).SerializeToString()


def test_a_refusal_reads_the_same_from_a_query_and_a_transaction(admin):
    with pytest.raises(Refused) as query:
        query_contract(admin, "Job", job="nowhere")
    with pytest.raises(Refused) as transaction:
        invoke_contract(admin, "Approve", job="nowhere", nodes=[])
    assert query.value.code == transaction.value.code == "missing"
    assert str(query.value) == f"missing: {query.value.reason}" == str(transaction.value)
    assert len(transaction.value.transaction_id) == 64


def test_the_chaincode_sees_the_callers_role(clients):
    with pytest.raises(Refused) as refused:
        propose_job(clients.open_client(role="node"))
    assert refused.value.code == "forbidden"


def test_many_writers_at_once_lose_nothing(clients):
    writers = [clients.open_client(name) for name in ORGANISATIONS]
    with ThreadPoolExecutor(60) as executor:
        commits = dict(executor.map(propose_job, writers * 20))
    assert len({commit.transaction_id for commit in commits.values()}) == 60
    assert commits.keys() <= set(list_jobs_by_page(writers[0]))


def test_of_conflicting_transactions_only_the_first_is_valid(admin):
    job_name = generate_job_name()
    first, *others = transactions = [endorse_proposal(admin, job_name) for _ in range(4)]
    first.commit()
    for transaction in transactions:
        transaction.submit()
    for transaction in others:
        with pytest.raises(InvalidCommit) as invalid:
            transaction.status()
        assert (invalid.value.code, invalid.value.transaction_id) == ("MVCC_READ_CONFLICT", transaction.transaction_id)


def test_a_conflicting_call_is_endorsed_again_and_then_refused(admin, monkeypatch):
    job_name = generate_job_name()
    conflicting, commit = endorse_proposal(admin, job_name), Transaction.commit

    def commit_after_conflicting_transaction(transaction, timeout):
        commit(conflicting)
        return commit(transaction, timeout)

    monkeypatch.setattr(Transaction, "commit", commit_after_conflicting_transaction)
    with pytest.raises(Refused) as refused:
        admin.submit(MAIN_CHANNEL, "Propose", build_proposal(job_name))
    assert refused.value.code == "repeated"


def test_a_resubmitted_envelope_commits_once(admin):
    start = admin.height(MAIN_CHANNEL)
    transaction = endorse_proposal(admin)
    transaction.submit()
    transaction.submit()
    commit = transaction.status()
    transaction.submit()

    def assert_validation_codes():
        codes = [
            TxValidationCode.Name(code)
            for block in read_blocks(admin, first_block=start)
            for envelope, code in zip(block.data.data, get_validation_codes(block), strict=True)
            if envelope == transaction.envelope.SerializeToString()
        ]
        assert codes == ["VALID", "DUPLICATE_TXID", "DUPLICATE_TXID"]

    retry_on_error(assert_validation_codes, AssertionError)  # A duplicate has no commit status of its own to wait for.
    assert transaction.status() == commit


def test_an_envelope_that_was_lost_is_sent_again(admin, monkeypatch):
    submitted_ids, submit = [], Transaction.submit

    def drop_first_submission(transaction, timeout):
        submitted_ids.append(transaction.transaction_id)
        if len(submitted_ids) > 1:
            submit(transaction, timeout)

    monkeypatch.setattr(Transaction, "submit", drop_first_submission)
    _, commit = propose_job(admin)
    assert len(submitted_ids) > 1
    assert set(submitted_ids) == {commit.transaction_id}


def test_the_status_of_a_transaction_that_was_never_sent_ends_at_its_deadline(admin):
    transaction = endorse_proposal(admin)
    with pytest.raises(Unavailable) as unavailable:
        transaction.status(timeout=0.2)
    assert unavailable.value.transaction_id == transaction.transaction_id


@pytest.mark.parametrize("size", [300_000, MAX_CALL_BYTES - 1000, 15_000_000])
def test_oversized_arguments_are_refused(admin, size):
    with pytest.raises(Refused) as refused:
        propose_job(admin, settings="x" * size)
    assert refused.value.code == "invalid"


@pytest.mark.parametrize("limit", [1, 7])
def test_pages_hold_every_job_once_and_in_order(admin, limit):
    proposed_names = {propose_job(admin)[0] for _ in range(3)}
    jobs = list_jobs_by_page(admin, limit)
    assert jobs == sorted(set(jobs)) == list_jobs_by_page(admin)
    assert proposed_names <= set(jobs)


def test_a_query_may_be_committed_and_returns_its_result(admin):
    job_name, _ = propose_job(admin)
    assert json.loads(invoke_contract(admin, "Job", job=job_name).result) == query_contract(admin, "Job", job=job_name)


def test_every_organisation_gets_the_same_block(clients):
    _, commit = propose_job(clients.open_client())
    blocks = [clients.open_client(name).block(MAIN_CHANNEL, commit.block_number) for name in ORGANISATIONS]
    assert blocks[0].header == blocks[1].header == blocks[2].header


def test_a_block_that_does_not_exist_is_an_error(admin):
    with pytest.raises(LedgerError, match="GetBlockByNumber"):
        admin.block(MAIN_CHANNEL, 10**9)
