"""Anchoring a ledger's head on an EVM chain, and auditing a bundle against the anchors."""

import shutil
import socket

import pytest
from typer.testing import CliRunner

from fedloom.audit import Anchors, read_roots, verify
from fedloom.common.errors import UserError
from fedloom.ledger.anchor import AnchorError, EvmClient, anchor_head, load_account
from fedloom.ledger.blocks import build_block, compute_block_hash
from fedloom_cli.main import app
from tests.audit.bundle_editing import edit_blocks, sign_manifest
from tests.audit.scripted import load_signer

pytest.importorskip("eth_tester")


@pytest.fixture(scope="module")
def local_evm():
    from tests.audit.evm import LocalEvm

    return LocalEvm()


@pytest.fixture(scope="module")
def rpc_url(local_evm):
    with local_evm.serve_rpc() as url:
        yield url


@pytest.fixture
def key_path(local_evm, tmp_path):
    return local_evm.create_funded_account(tmp_path)[1]


def read_anchors(rpc_url, key_path):
    return Anchors("the account", EvmClient(rpc_url).list_anchors(key_path.stem))


def test_the_commands_anchor_only_hashes_and_audit_against_them(local_evm, rpc_url, key_path, job_factory):
    job = job_factory()
    job.start_job()
    job.attest_start()
    job.run_rounds()
    bundle, identity = job.export_bundle(), job.network.identity("Org1", "aggregator", "aggregator")
    for _ in range(2):  # The second call finds no new block.
        completed = CliRunner().invoke(
            app, ["anchor", "--identity", str(identity), "--rpc", rpc_url, "--key", str(key_path)]
        )
        assert job.export_summary.head in completed.output, completed.exception
    genesis = compute_block_hash(job.get_contract().client.block("training", 0).header).hex()
    assert list(EvmClient(rpc_url).list_anchors(key_path.stem)) == [genesis, job.export_summary.head]
    payloads = [
        request["params"][0]["data"] for request in local_evm.requests if request["method"] == "eth_estimateGas"
    ]
    assert [(len(data), data[-64:]) for data in payloads[-2:]] == [(106, genesis), (106, job.export_summary.head)]

    completed = CliRunner().invoke(app, ["audit", str(bundle), "--anchor", key_path.stem.lower(), "--rpc", rpc_url])
    assert f"which hold the whole job, are as anchored by account {key_path.stem} on EVM chain" in completed.output
    assert "did not rewrite" not in completed.output
    assert "secret" not in completed.output + bundle.with_name("audit-report.html").read_text()


def test_a_history_that_all_members_rewrote_fails_only_against_anchors(rpc_url, key_path, job_factory, tmp_path):
    job = job_factory(rounds=2)
    job.start_job()
    job.attest_start()
    anchor_head(job.get_contract().client, EvmClient(rpc_url), load_account(key_path))
    job.run_rounds(dissenter="Org3")
    job.run_rounds()
    honest_bundle = job.export_bundle()
    anchor_head(job.get_contract().client, EvmClient(rpc_url), load_account(key_path))
    assert "Org3 signed another result" in verify(honest_bundle, anchors=read_anchors(rpc_url, key_path)).findings[0]

    forged_bundle, network = shutil.copytree(honest_bundle, tmp_path / "forged"), job.network
    orderer, dissenter = (
        load_signer(network.directory / "Org1/orderer0", "Org1"),
        job.get_contract("Org3", "aggregator"),
    )
    with edit_blocks(forged_bundle) as blocks:
        dissent_block = max(
            block.header.number for block in blocks if dissenter.client.profile.certificate in block.data.data[0]
        )
        for number in range(dissent_block, len(blocks)):  # A duplicate transaction replaces the dissent.
            envelopes = blocks[number - 1 if number == dissent_block else number].data.data
            blocks[number] = build_block(blocks[number - 1].header, envelopes, orderer)
    sign_manifest(forged_bundle, network)
    unanchored_audit = verify(forged_bundle, roots=read_roots([network.directory]))
    assert (unanchored_audit.failure, unanchored_audit.findings) == (None, [])
    failure = verify(forged_bundle, anchors=read_anchors(rpc_url, key_path)).failure
    assert failure.startswith(
        f"Anchor 3 of the account, {job.export_summary.head}: the bundle has no block with its hash"
    )


def test_anchors_replace_a_head_and_later_ones_do_not_fail_a_terminated_job(rpc_url, key_path, job_factory):
    def anchor_current_head():
        anchor_head(job.get_contract().client, EvmClient(rpc_url), load_account(key_path))

    job = job_factory(rounds=2)
    job.start_job()
    job.attest_start()
    job.run_rounds()
    partial_bundle = job.export_bundle("partial")
    assert (
        verify(partial_bundle, anchors=read_anchors(rpc_url, key_path)).failure
        == "The anchors: the account has written none."
    )
    anchor_current_head()
    assert (
        "which hold 1 round, are as anchored"
        in verify(partial_bundle, anchors=read_anchors(rpc_url, key_path)).proved[-1]
    )
    job.run_rounds()
    full_bundle = job.export_bundle()
    assert (
        "did not rewrite the ledger after block"
        in verify(full_bundle, anchors=read_anchors(rpc_url, key_path)).unproved[-1]
    )
    anchor_current_head()
    assert "older than that anchor" in verify(partial_bundle, anchors=read_anchors(rpc_url, key_path)).failure
    job_factory().propose_job()
    anchor_current_head()
    assert verify(full_bundle, anchors=read_anchors(rpc_url, key_path)).passed


def test_an_account_serves_one_ledger_and_its_other_transactions_are_ignored(local_evm, rpc_url, key_path, job_factory):
    account, evm = load_account(key_path), EvmClient(rpc_url)
    payment = {"to": account.address, "value": 1, "gas": 21_000, "gasPrice": 10**10, "nonce": 0}
    local_evm.web3.eth.send_raw_transaction(account.sign_transaction(payment).raw_transaction)
    evm.write_anchor(account, "ab" * 32)
    assert list(evm.list_anchors(account.address)) == ["ab" * 32]
    with pytest.raises(UserError, match="anchors another ledger"):
        anchor_head(job_factory().get_contract().client, evm, account)


def test_invalid_inputs_and_outages_are_reported_without_secrets(rpc_url, key_path, tmp_path):
    (unfunded_key_path := tmp_path / "unfunded").write_text("12" * 32)
    with pytest.raises(AnchorError, match="has funds"):
        EvmClient(rpc_url).write_anchor(load_account(unfunded_key_path), "ab" * 32)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(AnchorError, match="No EVM chain answers at 127") as error:
            EvmClient(f"http://me:secret@127.0.0.1:{unlistening_socket.getsockname()[1]}/secret").write_anchor(
                load_account(key_path), "ab" * 32
            )
    assert "secret" not in str(error.value)
    for text in ("", "12" * 31, "00" * 32, "ff" * 32, "a phrase of words"):
        unfunded_key_path.write_text(text)
        with pytest.raises(UserError, match="holds no private key"):
            load_account(unfunded_key_path)
    with pytest.raises(UserError, match="no URL"):
        EvmClient("127.0.0.1:8545")
    with pytest.raises(UserError, match="not an account's address"):
        EvmClient(rpc_url).describe_account("0x12")
