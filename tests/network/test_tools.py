"""Locating Fabric, building the chaincode, and reserving ports."""

import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.common.errors import JobError, UserError
from fedloom.network import chaincode, is_fabric_installed, ports, start_network
from tests.network.helpers import build_fake_fabric, write_executables


@pytest.mark.parametrize("version", ["v3.1.5", "3.1.0"])
def test_fabric_on_path_is_found(bin_directory, version):
    assert not is_fabric_installed()
    write_executables(bin_directory, build_fake_fabric(version))
    assert is_fabric_installed()


@pytest.mark.parametrize(
    ("binaries", "message"),
    [
        ({}, "neither installed nor on PATH"),
        (build_fake_fabric("v2.5.16"), r"needs Fabric 3\.1\.x, but the version of .*peer is 2\.5\.16"),
        (build_fake_fabric("v3.10.0"), r"is 3\.10\.0"),
        (build_fake_fabric() | {"orderer": b"\x7fELF for another machine"}, "does not run on this machine"),
        ({"peer": build_fake_fabric()["peer"]}, "lacks orderer, configtxgen, osnadmin"),
    ],
)
def test_missing_or_wrong_fabric_is_reported_before_anything_is_written(
    network_directory, bin_directory, binaries, message
):
    write_executables(bin_directory, binaries)
    with pytest.raises(UserError, match=f"{message}.*fedloom network install"):
        start_network(network_directory)
    assert not network_directory.exists()


def test_go_is_needed_only_until_the_chaincode_is_built(network_directory, bin_directory, monkeypatch):
    assert shutil.which("go") is None
    assert chaincode.build_binary().exists()
    monkeypatch.setenv("XDG_CACHE_HOME", str(bin_directory.parent / "cache"))
    with pytest.raises(UserError, match="no Go toolchain on PATH"):
        start_network(network_directory, embedded=True)
    assert not network_directory.exists()


def test_concurrent_callers_build_each_source_once(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    (source / "go.mod").write_text("module tiny\n")
    (source / "main.go").write_text("package main\nfunc main() {}\n")
    monkeypatch.setattr(chaincode, "get_bundled_directory", lambda _: source)
    monkeypatch.setattr(chaincode, "get_cache_directory", lambda: tmp_path / "cache")
    with ThreadPoolExecutor() as executor:
        ((binary, _),) = set(
            executor.map(lambda _: (chaincode.build_binary(), chaincode.build_binary().stat().st_ino), range(4))
        )

    (source / "main.go").write_text("package main\nfunc main() { misspelt() }\n")
    with pytest.raises(JobError, match="misspelt"):
        chaincode.build_binary()
    assert list(binary.parent.iterdir()) == [binary]


def test_reserved_or_bound_ports_are_not_reserved_again(monkeypatch):
    with ports.reserve_block() as reserved:
        monkeypatch.setattr(ports, "_BLOCK_STARTS", range(reserved.start - 1, reserved.stop, len(reserved) + 1))
        with pytest.raises(UserError, match="consecutive ports"), ports.reserve_block():
            pass
    with socket.create_server((ports.HOST, reserved[-1])), pytest.raises(UserError), ports.reserve_block():
        pass
    with ports.reserve_block() as reserved_again:
        assert reserved_again == reserved


def test_a_released_block_is_reserved_again_only_after_the_other_blocks(tmp_path, monkeypatch):
    with ports.reserve_block() as first_block, ports.reserve_block() as second_block:
        monkeypatch.setattr(ports, "_BLOCK_STARTS", [first_block.start - 1, second_block.start - 1])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    blocks = []
    for _ in range(12):
        with ports.reserve_block() as block:
            blocks.append(block)
        time.sleep(0.02)  # Above the resolution of a file's modification time.
    assert blocks in ([first_block, second_block] * 6, [second_block, first_block] * 6)
