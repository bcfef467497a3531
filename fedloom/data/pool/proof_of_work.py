"""The proof of work that a node attaches to its pool offer. The chaincode verifies it."""

import hashlib
import itertools


def find_nonce(job_name: str, organisation: str, node_name: str, difficulty: int) -> str:
    """Return the first nonce whose SHA-256, with this job and identity, starts with `difficulty` zero bits."""
    prefix = f"fedloom-puzzle\n{job_name}\n{organisation}\n{node_name}\n".encode()
    max_hash = (2 ** (256 - difficulty) - 1).to_bytes(32)
    return str(next(n for n in itertools.count() if hashlib.sha256(b"%b%d" % (prefix, n)).digest() <= max_hash))
