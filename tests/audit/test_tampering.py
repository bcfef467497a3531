"""Every change to a bundle fails its audit, and the failure names its location."""

import json
import shutil

import pytest
from fabric_protos.common.common_pb2 import Metadata
from typer.testing import CliRunner

from fedloom.audit import read_roots, verify
from fedloom.common.errors import JobError
from fedloom.ledger.blocks import build_block, compute_block_hash, compute_data_hash
from fedloom.ledger.profile import Profile
from fedloom.network.pki import CertificateAuthority, build_subject
from fedloom_cli.main import app
from tests.audit.bundle_editing import edit_blocks, find_block_containing, flip_bit, sign_manifest
from tests.audit.scripted import load_peer_signer


def load_certificate(network, organisation, role):
    return Profile.load(network.identity(organisation, role, role)).certificate


def test_a_flipped_byte_in_an_update_exits_with_an_error_and_a_report_that_name_it(bundle_copy):
    flip_bit(path := min((bundle_copy / "updates/2").iterdir()))
    error = CliRunner().invoke(app, ["audit", str(bundle_copy)]).exception
    assert isinstance(error, JobError) and error.exit_code == 1
    assert "Round 2, the update of client" in str(error) and path.name in str(error)
    assert path.name in bundle_copy.with_name("audit-report.html").read_text()


def test_a_flipped_byte_in_any_model_layout_or_report(bundle_copy):
    for path in (bundle_copy / "models").iterdir():
        flip_bit(path)
        assert f"(models/{path.name}): the file does not match its digest" in verify(bundle_copy).failure
        flip_bit(path)


@pytest.mark.parametrize(("channel", "number"), [("training", 0), ("training", 7), ("pool", 2)])
def test_a_flipped_byte_in_a_block(bundle_copy, channel, number):
    with edit_blocks(bundle_copy, channel) as blocks:
        envelope = blocks[number].data.data[0]
    path = bundle_copy / f"{channel}.blocks"
    flip_bit(path, path.read_bytes().index(envelope) + len(envelope) // 2)
    assert verify(bundle_copy).failure.startswith(f"Block {number} of channel {channel}: ")


@pytest.mark.parametrize(
    ("order", "expected_failure"),
    [
        ((4, 6, 7), "Block 5 of channel training: block 6 is in its place."),
        ((4, 5, 5, 6, 7), "Block 6 of channel training: block 5 is in its place."),
        ((4, 6, 5, 7), "Block 5 of channel training: block 6 is in its place."),
    ],
    ids=["dropped", "repeated", "reordered"],
)
def test_blocks_out_of_order(bundle_copy, order, expected_failure):
    with edit_blocks(bundle_copy) as blocks:
        blocks[4:8] = [blocks[number] for number in order]
    assert verify(bundle_copy).failure == expected_failure


def test_a_block_removed_and_the_later_hashes_recomputed(bundle_copy):
    with edit_blocks(bundle_copy) as blocks:
        del blocks[5]
        for number in range(5, len(blocks)):
            blocks[number].header.number = number
            blocks[number].header.previous_hash = compute_block_hash(blocks[number - 1].header)
    assert verify(bundle_copy).failure == "Block 5 of channel training: no orderer of the channel signed it."


def test_a_block_signed_by_a_member_that_is_not_an_orderer(reference, bundle_copy):
    with edit_blocks(bundle_copy) as blocks:
        blocks[5] = build_block(blocks[4].header, blocks[5].data.data, load_peer_signer(reference.network, "Org1"))
    assert verify(bundle_copy).failure == "Block 5 of channel training: no orderer of the channel signed it."


def test_transactions_split_differently_from_the_signed_block(bundle_copy):
    with edit_blocks(bundle_copy) as blocks:
        envelope = blocks[5].data.data.pop()
        blocks[5].data.data.extend([envelope[:100], envelope[100:]])
        assert blocks[5].header.data_hash == compute_data_hash(blocks[5])
    assert verify(bundle_copy).failure.startswith("Block 5 of channel training: its transactions are not divided as")


def test_a_file_truncated_in_the_middle_of_a_block(bundle_copy):
    path = bundle_copy / "training.blocks"
    last_block = json.loads((bundle_copy / "bundle.json").read_text())["heads"]["training"]["block"]
    path.write_bytes(path.read_bytes()[:-10])
    assert verify(bundle_copy).failure.startswith(f"Block {last_block} of channel training: the file is cut short")


@pytest.mark.parametrize("channel", ["training", "pool"])
def test_a_chain_truncated_between_blocks(bundle_copy, channel):
    with edit_blocks(bundle_copy, channel) as blocks:
        blocks.pop()
    assert verify(bundle_copy).failure.startswith(f"{channel}.blocks: it is cut short after block {len(blocks) - 1}")


def test_a_prefix_that_the_exporter_signed_fails(reference, bundle_copy):
    with edit_blocks(bundle_copy) as blocks:
        blocks.pop()
    sign_manifest(bundle_copy, reference.network)
    assert "may be truncated: it stops after round 1" in verify(bundle_copy).failure
    assert "may be truncated" in verify(bundle_copy, head=compute_block_hash(blocks[0].header).hex()).failure
    assert verify(bundle_copy, head=reference.job.export_summary.head).failure.startswith("The head: ")
    assert verify(bundle_copy, head=compute_block_hash(blocks[-1].header).hex()).passed


@pytest.mark.parametrize("name", ["bundle.json", "bundle.sig", "training.blocks", "pool.blocks", "updates", "models"])
def test_a_missing_part(bundle_copy, name):
    shutil.move(bundle_copy / name, bundle_copy.parent / "removed")
    assert name in verify(bundle_copy).failure and "is missing" in verify(bundle_copy).failure


def test_a_callers_certificate_swapped_in_a_transaction(reference, bundle_copy):
    original, replacement = (load_certificate(reference.network, name, "aggregator") for name in ("Org3", "Org2"))
    with edit_blocks(bundle_copy) as blocks:
        block = find_block_containing(blocks, original)
        block.data.data[0] = block.data.data[0].replace(original, replacement)
    assert verify(bundle_copy).failure.startswith(f"Block {block.header.number} of channel training: ")


def test_an_orderers_certificate_swapped(reference, bundle_copy):
    with edit_blocks(bundle_copy) as blocks:
        metadata = Metadata.FromString(blocks[5].metadata.metadata[0])
        metadata.signatures[0].signature_header = (
            load_peer_signer(reference.network, "Org2").create_signature_header().SerializeToString()
        )
        blocks[5].metadata.metadata[0] = metadata.SerializeToString()
    assert verify(bundle_copy).failure == "Block 5 of channel training: no orderer of the channel signed it."


def test_the_exporters_certificate_swapped(reference, bundle_copy):
    sign_manifest(bundle_copy, reference.network, "node")
    assert verify(bundle_copy).failure == "bundle.json: bundle.sig is not the signature of a member's admin on it."


def test_a_bundle_from_other_roots_than_the_auditors(reference, tmp_path):
    CertificateAuthority.generate_root(tmp_path, build_subject("Org2", "Org2 ca"))
    foreign_roots = read_roots([tmp_path / "cert.pem"])
    member_roots = [
        root for name in ("Org1", "Org3") for root in read_roots([reference.network.directory / name / "ca/cert.pem"])
    ]
    untrusted = "Block 0 of channel training: its root certificate for 'Org2' is not a trusted one."
    assert verify(reference.bundle, roots=member_roots + foreign_roots).failure == untrusted
    assert verify(reference.bundle, roots=member_roots).failure == untrusted
    assert verify(reference.bundle, roots=reference.roots + foreign_roots).failure.startswith(
        "The roots: the one given for 'Org2' is in"
    )


def test_a_later_format_requires_an_upgrade(bundle_copy):
    (bundle_copy / "bundle.json").write_text('{"format": 2}')
    assert verify(bundle_copy).failure == "bundle.json: it has format 2, and this release reads 1. Upgrade."
