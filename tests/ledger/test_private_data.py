import secrets

import pytest

from fedloom.ledger.errors import Refused
from fedloom.ledger.profile import POOL_CHANNEL
from tests.ledger.calls import (
    cancel_job,
    invoke_contract,
    offer_chunks,
    query_contract,
    read_blocks,
    read_chunk,
    start_job,
)


def find_copies_on_disk(network, chunk):
    """Return the network's files that contain the start, the middle or the end of `chunk`."""
    fragments = [chunk[start : start + 32] for start in (0, len(chunk) // 2, len(chunk) - 32)]
    contents = {path: path.read_bytes() for path in network.directory.rglob("*") if path.is_file()}
    return [path for path, content in contents.items() if any(fragment in content for fragment in fragments)]


def test_private_data_is_given_read_and_purged_and_never_enters_a_block(network, clients):
    node, reader = clients.open_client(role="node"), clients.open_client("Org2", "aggregator")
    first_block, job_name = node.height(POOL_CHANNEL), start_job(clients.open_client)
    chunks = [secrets.token_bytes(size) for size in (999_999, 64, 3000)]
    offer_chunks(node, job_name, chunks)
    with pytest.raises(Refused, match="invalid"):
        invoke_contract(node, "Give", POOL_CHANNEL, {"chunk": chunks[1]}, job=job_name, index=0)
    for index, chunk in enumerate(chunks):
        invoke_contract(node, "Give", POOL_CHANNEL, {"chunk": chunk}, job=job_name, index=index)
        assert read_chunk(reader, job_name, index) == chunk
    chain = b"".join(block.SerializeToString() for block in read_blocks(node, POOL_CHANNEL, first_block))
    assert not any(chunk[:32] in chain for chunk in chunks)
    if network.kind == "embedded":
        assert all(find_copies_on_disk(network, chunk) for chunk in chunks)

    with pytest.raises(Refused, match="phase"):  # Only the main channel records that the job is running.
        invoke_contract(reader, "Purge", POOL_CHANNEL, job=job_name, seat=0)
    cancel_job(clients.open_client, job_name)
    invoke_contract(reader, "Purge", POOL_CHANNEL, job=job_name, seat=0)
    assert query_contract(reader, "Pool", POOL_CHANNEL, job=job_name)["purged"] == [0]
    with pytest.raises(Refused):
        read_chunk(reader, job_name, 0)
    if network.kind == "embedded":  # Fabric's own database logs keep the bytes.
        assert not any(find_copies_on_disk(network, chunk) for chunk in chunks)
