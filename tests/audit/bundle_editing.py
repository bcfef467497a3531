"""Helpers that modify a copy of a bundle."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedloom.audit.bundle import BundleReader, write_block
from fedloom.ledger.blocks import compute_block_hash
from fedloom.ledger.profile import Profile
from fedloom.ledger.signatures import Signer
from fedloom.network import Network


@contextmanager
def edit_blocks(bundle: Path, channel: str = "training") -> Iterator[list[Any]]:
    """Yield the list of a channel's blocks, and write it back afterwards."""
    blocks = list(BundleReader(bundle).read_blocks(channel))
    yield blocks
    with (bundle / f"{channel}.blocks").open("wb") as file:
        for block in blocks:
            write_block(file, block)


def flip_bit(path: Path, offset: int = -1) -> None:
    """Invert the lowest bit of the byte at `offset`."""
    content = bytearray(path.read_bytes())
    content[offset % len(content)] ^= 1
    path.write_bytes(content)


def sign_manifest(bundle: Path, network: Network, role: str = "admin", **overrides: Any) -> None:
    """Sign a manifest that matches the edited blocks, with `overrides`, as a dishonest exporter in Org1 would."""
    profile = Profile.load(network.identity("Org1", role, role))
    manifest = json.loads((bundle / "bundle.json").read_text())
    *_, last = BundleReader(bundle).read_blocks("training")
    manifest["heads"]["training"] = {"block": last.header.number, "hash": compute_block_hash(last.header).hex()}
    content = json.dumps(manifest | overrides | {"certificate": profile.certificate.decode()}).encode()
    (bundle / "bundle.json").write_bytes(content)
    (bundle / "bundle.sig").write_bytes(Signer("Org1", profile.certificate, profile.key).sign_message(content))


def find_block_containing(blocks: Iterable[Any], content: bytes) -> Any:
    """Return the first block with a transaction that contains `content`."""
    return next(block for block in blocks if any(content in envelope for envelope in block.data.data))
