"""`fedloom network install`, from local archives and from a loopback HTTP server."""

import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from typer.testing import CliRunner

from fedloom.common.errors import JobError, UserError
from fedloom.network import installer, is_fabric_installed
from fedloom.network.fabric_release import get_install_directory, require_fabric_binaries
from fedloom_cli.network import app
from tests.network.helpers import build_fake_fabric, write_executables

pytestmark = pytest.mark.usefixtures("bin_directory")


def build_release_archive(binaries, **extra_entries):
    """Return a tar.gz with Fabric's layout. A bytes value becomes a regular file, and a string a symbolic link."""
    buffer = io.BytesIO()
    entries = {f"bin/{name}": content for name, content in binaries.items()} | {"config/core.yaml": b""} | extra_entries
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def archive(tmp_path):
    archive = tmp_path / "served" / "fabric.tar.gz"
    archive.parent.mkdir()
    archive.write_bytes(build_release_archive(build_fake_fabric()))
    return archive


@pytest.fixture
def server(archive, monkeypatch):
    """A loopback server that serves `archive` behind a redirect, as GitHub does."""

    class ReleaseHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if "/hyperledger-fabric-" not in self.path:
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"/{archive.name}")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), partial(ReleaseHandler, directory=archive.parent)) as server:
        monkeypatch.setattr(installer, "RELEASES", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("downloaded", [True, False])
def test_install_prints_the_digest_and_takes_precedence_over_path(server, archive, bin_directory, downloaded):
    write_executables(bin_directory, build_fake_fabric("v2.5.16"))
    for _ in range(2):
        result = CliRunner().invoke(app, ["install"] if downloaded else ["install", str(archive)])
        assert hashlib.sha256(archive.read_bytes()).hexdigest() in result.output
    assert require_fabric_binaries()["peer"] == str(get_install_directory() / "peer")


def test_failed_download_suggests_installing_from_a_file(server, archive, monkeypatch):
    monkeypatch.setattr(installer, "MAX_BYTES", 10)
    with pytest.raises(JobError, match=r"more than 10 bytes.*install ARCHIVE"):
        installer.install_fabric(installer.get_release_url())
    archive.unlink()
    with pytest.raises(JobError, match=r"status 404.*install ARCHIVE"):
        installer.install_fabric(installer.get_release_url())
    assert not is_fabric_installed()


def test_only_regular_files_in_bin_are_unpacked(archive, tmp_path):
    escaping_entries = {
        "bin/../../../stray": b"",
        str(tmp_path / "stray"): b"",
        "bin/link": str(tmp_path),
        "bin/link/stray": b"",
    }
    archive.write_bytes(build_release_archive(build_fake_fabric(), **escaping_entries))
    install_directory = installer.install_fabric(archive).directory
    assert {binary.name for binary in install_directory.iterdir()} == set(build_fake_fabric())
    assert not list(tmp_path.rglob("stray"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "cannot be unpacked"),
        (build_release_archive(build_fake_fabric())[:100], "cannot be unpacked"),
        (build_release_archive(build_fake_fabric(), big=bytes(200_000)), "holds more than 100,000 bytes"),
        (build_release_archive(build_fake_fabric("v2.5.16")), r"needs Fabric 3\.1\.x"),
        (build_release_archive(build_fake_fabric() | {"peer": "orderer"}), "lacks peer"),
        (None, "No such file"),
    ],
    ids=["not an archive", "truncated", "too large", "old version", "symbolic link", "absent"],
)
def test_invalid_archive_keeps_the_previous_installation(archive, monkeypatch, content, message):
    monkeypatch.setattr(installer, "MAX_BYTES", 100_000)
    install_directory = installer.install_fabric(archive).directory
    archive.unlink()
    if content:
        archive.write_bytes(content)
    with pytest.raises(UserError, match=message):
        installer.install_fabric(archive)
    assert is_fabric_installed()
    assert list(install_directory.parent.iterdir()) == [install_directory]
