"""Any mutation of a bundle makes the audit report a failure. It never passes, raises or hangs."""

import os
import shutil
from contextlib import suppress

import pytest
from fabric_protos.common.common_pb2 import Block, Envelope
from google.protobuf.message import DecodeError
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedloom.audit import read_roots, report_page, verify
from fedloom.audit.bundle import BundleReader
from fedloom.common.errors import UserError
from fedloom.ledger.blocks import build_block, compute_data_hash
from fedloom.ledger.channel import Channel
from fedloom.ledger.validation import VALID, validate_block
from tests.audit.bundle_editing import edit_blocks, sign_manifest
from tests.audit.scripted import load_signer

FUZZ_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=120)
SPLICES = st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 1, 4, 300]), st.binary(max_size=6))


def splice_bytes(content, fraction, removed_count, inserted):
    """Replace `removed_count` bytes at `fraction` of the length by `inserted`. Skip examples that change nothing."""
    start = int(fraction * len(content))
    changed = content[:start] + inserted + content[start + removed_count :]
    assume(changed != content)
    return changed


def corrupt_envelope(envelope, splice):
    """Splice a serialised envelope. Skip examples that only add an unknown protobuf field, which parsers ignore."""
    changed, original = splice_bytes(envelope, *splice), Envelope.FromString(envelope)
    with suppress(DecodeError):
        parsed = Envelope.FromString(changed)
        assume((parsed.payload, parsed.signature) != (original.payload, original.signature))
    return changed


@pytest.fixture
def reference(embedded_reference):
    return embedded_reference


def test_any_splice_in_any_file_fails(bundle_copy):
    files = sorted(path for path in bundle_copy.rglob("*") if path.is_file())

    @FUZZ_SETTINGS
    @given(st.sampled_from(files) | st.sampled_from([path for path in files if path.parent == bundle_copy]), SPLICES)
    def check_splice(path, splice):
        content = path.read_bytes()
        path.write_bytes(splice_bytes(content, *splice))
        audit = verify(bundle_copy)
        path.write_bytes(content)
        assert audit.failure
        assert "do not rely on this bundle" in report_page(audit)

    check_splice()


def test_every_byte_around_a_blocks_transactions_is_checked(bundle_copy):
    path = bundle_copy / "training.blocks"
    content, (genesis, first, *_) = path.read_bytes(), BundleReader(bundle_copy).read_blocks("training")
    start = content.index(genesis.data.data[0])
    end = content.index(first.data.data[-1]) + len(first.data.data[-1])
    tail = end + len(first.metadata.SerializeToString()) + 3
    between_blocks = range(start + len(genesis.data.data[0]), content.index(first.data.data[0]))
    for offset in (*range(start), *between_blocks, *range(end, end + 40), *range(tail - 110, tail)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1 << offset % 8]) + content[offset + 1 :])
        assert verify(bundle_copy).failure.startswith("Block "), offset


def test_a_corrupt_genesis_block_with_a_matching_hash_fails(bundle_copy):
    genesis = next(BundleReader(bundle_copy).read_blocks("training"))

    @FUZZ_SETTINGS
    @given(SPLICES)
    def check_splice(splice):
        forged = Block(data={"data": [splice_bytes(genesis.data.data[0], *splice)]})
        forged.header.data_hash = compute_data_hash(forged)
        with edit_blocks(bundle_copy) as blocks:
            blocks[0] = forged
        assert verify(bundle_copy).failure.startswith(("Block 0 ", "Block 1 "))

    check_splice()


def test_a_corrupt_transaction_that_an_orderer_signs_is_never_valid(reference):
    genesis, *blocks = BundleReader(reference.bundle).read_blocks("training")
    channel, envelopes = (
        Channel.from_config_block(genesis),
        [envelope for block in blocks for envelope in block.data.data],
    )

    @settings(FUZZ_SETTINGS, max_examples=400)
    @given(st.sampled_from(envelopes), SPLICES.filter(lambda splice: splice[0] < 0.95))
    def check_splice(envelope, splice):
        block = Block(data={"data": [corrupt_envelope(envelope, splice)]})
        (result,) = validate_block(block, channel, lambda key: None, lambda transaction_id: False)
        assert result.code != VALID and not result.effects.writes

    check_splice()


def test_a_corrupt_configuration_that_an_orderer_signs_fails(reference, bundle_copy):
    orderer, blocks = (
        load_signer(reference.network.directory / "Org1/orderer0", "Org1"),
        list(BundleReader(bundle_copy).read_blocks("training")),
    )

    @settings(FUZZ_SETTINGS, max_examples=40)
    @given(SPLICES.filter(lambda splice: splice[0] > 0.3))
    def check_splice(splice):
        envelope = splice_bytes(blocks[0].data.data[0], *splice)
        with edit_blocks(bundle_copy) as edited:
            edited[1:] = [build_block(blocks[0].header, [envelope], orderer)]
        sign_manifest(bundle_copy, reference.network)
        assert verify(bundle_copy).failure

    check_splice()


def test_oversized_and_special_files_are_refused_unread(bundle_copy):
    update = min((bundle_copy / "updates/1").iterdir())
    os.truncate(update, 1 << 36)
    assert "longer than its limit" in verify(bundle_copy).failure
    update.unlink()
    os.mkfifo(update)
    assert "is missing" in verify(bundle_copy).failure
    (bundle_copy / "training.blocks").write_bytes(b"\xff" * 4)
    os.truncate(bundle_copy / "training.blocks", 1 << 36)
    assert verify(bundle_copy).failure == "Block 0 of channel training: it is longer than any block."
    shutil.rmtree(bundle_copy)


def test_invalid_arguments_raise_instead_of_failing_the_audit(reference, tmp_path):
    with pytest.raises(UserError, match="not an audit bundle"):
        verify(tmp_path)
    with pytest.raises(UserError, match="64 hex digits"):
        verify(reference.bundle, head="12")
    admin = reference.network.identity("Org1", "admin", "admin")
    expected_messages = {
        tmp_path: "contains no root",
        tmp_path / "x": "no file",
        admin / "key.pem": "not a PEM",
        admin: "not a root",
    }
    for path, message in expected_messages.items():
        with pytest.raises(UserError, match=message):
            read_roots([path])
