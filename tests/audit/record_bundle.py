"""Records the current format's stored bundle on Fabric. Never record again a format that a release has written."""

import shutil
import tempfile
from pathlib import Path

from fedloom.audit.bundle import FORMAT_VERSION
from fedloom.network import node_certificates, running
from tests.audit.scripted import REFERENCE_SETTINGS, create_scripted_job, run_reference_job

BUNDLES_DIRECTORY = Path(__file__).with_name("bundles")


def main() -> None:
    """Write `bundles/format-N.tar.xz`, with the reference job's bundle and the network's roots."""
    with tempfile.TemporaryDirectory() as directory, running(Path(directory, "net"), embedded=False) as network:
        network.identity("Org3", "node", "spare")
        node_certificates.revoke_certificate(network.get_organisation_directory("Org3"), "spare")
        with create_scripted_job(network, Path(directory), **REFERENCE_SETTINGS) as job:
            *_, bundle = run_reference_job(job)
        archive_root = Path(directory, "archive")
        shutil.copytree(bundle, archive_root / "audit")
        shutil.copy(network.directory / "Org1/roots.pem", archive_root)
        print(shutil.make_archive(str(BUNDLES_DIRECTORY / f"format-{FORMAT_VERSION}"), "xztar", archive_root))


if __name__ == "__main__":
    main()
