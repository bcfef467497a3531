"""A bundle that an earlier release wrote must keep passing. It needs no ledger."""

import tarfile

import pytest

from fedloom.audit import read_roots, verify
from fedloom.audit.bundle import FORMAT_VERSION
from tests.audit.record_bundle import BUNDLES_DIRECTORY


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_a_stored_bundle_from_fabric_still_passes(format_version, tmp_path):
    with tarfile.open(BUNDLES_DIRECTORY / f"format-{format_version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    audit = verify(tmp_path / "audit", roots=read_roots([tmp_path / "roots.pem"]))
    assert (audit.failure, audit.ledger, audit.ending, audit.recomputed) == (None, "etcdraft", "rounds", 2)
    assert audit.findings == ["Org3 signed another result than the quorum in round 2."]
    assert audit.pool and len(audit.changes) == 2
