"""Reading the values that the organisations of a secret-shared job reveal on the ledger."""

from collections.abc import Sequence

from fedloom.aggregation.secure.keys import is_public_key
from fedloom.aggregation.secure.transcript import REVEAL_STEPS
from fedloom.common.errors import JobError, UserError
from fedloom.ledger.contract import Contract

Reveals = dict[str, dict[str, str]]
"""By step and organisation, 32 bytes in hex: a public key, two random seeds, or a file's digest."""


def read_public_keys(contract: Contract, organisations: Sequence[str]) -> list[bytes]:
    """Return the public keys that `organisations` revealed in round 0, in that order."""
    revealed_keys = contract.get_reveals(0)["key"]
    if len(revealed_keys) < 3:
        raise JobError("not all three organisations have revealed their public keys")
    public_keys = [bytes.fromhex(revealed_keys[name]) for name in organisations]
    for name, public_key in zip(organisations, public_keys, strict=True):
        if not is_public_key(public_key):
            raise UserError(
                f"{name}'s public key for job {contract.job_name} is invalid, and would not protect the shares. "
                "Cancel the job."
            )
    return public_keys


def list_revealed_digests(reveals: Reveals) -> list[str]:
    """Return the digests of a round's revealed files, which are stored in the namespace of its updates."""
    return [digest for step in REVEAL_STEPS[1:] for digest in reveals[step].values()]
