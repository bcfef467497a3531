"""Anchoring a ledger's head: once, or in the background as its jobs progress."""

import logging
import threading
from pathlib import Path
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.anchor.evm import EvmClient, load_account
from fedloom.ledger.blocks import compute_block_hash
from fedloom.ledger.client import Client
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.ledger.records import JobStatus

log = logging.getLogger("fedloom")

_BACKOFF = wait_exponential(multiplier=1, max=300)


def anchor_head(client: Client, evm: EvmClient, account: Any) -> tuple[int, str]:
    """Anchor the main channel's last block unless it is anchored already, and return its number and hash.

    An account's first anchor is the genesis block, which binds the account to the ledger: an audit treats every anchor
    of the account as a claim about that one ledger.
    """
    head_number = client.height(MAIN_CHANNEL) - 1
    genesis, head = (
        compute_block_hash(client.block(MAIN_CHANNEL, block_number).header).hex() for block_number in (0, head_number)
    )
    if (first_anchor := next(evm.list_anchors(account.address), None)) is None:
        evm.write_anchor(account, genesis)
    elif first_anchor != genesis:
        raise UserError(f"Account {account.address} anchors another ledger. Use an account of its own for each ledger.")
    if next(evm.list_anchors(account.address, newest_first=True), None) != head:
        evm.write_anchor(account, head)
    return head_number, head


class Anchorer:
    """Anchors the ledger after every `round_interval` rounds of a job and at its end, from a background thread."""

    def __init__(self, client: Client, rpc_url: str, key_path: Path, round_interval: int) -> None:
        self._client, self._round_interval = client, round_interval
        self._evm, self._account = EvmClient(rpc_url), load_account(key_path)
        self._milestones: dict[str, tuple[int, bool]] = {}
        self._anchor_requested = threading.Event()
        threading.Thread(target=self._run_anchor_loop, name="anchor", daemon=True).start()

    def handle_status(self, status: JobStatus) -> None:
        """Request an anchor if the job has completed another interval or has ended. This does not block."""
        job = status.job
        has_ended, final_round_count = job.phase == "ended", max(job.round_number - 1, 0)
        milestone = final_round_count if has_ended else final_round_count // self._round_interval, has_ended
        if milestone != self._milestones.get(job.proposal.job_name, (0, False)):
            self._milestones[job.proposal.job_name] = milestone
            self._anchor_requested.set()

    def _run_anchor_loop(self) -> None:
        retrying = Retrying(
            retry=retry_if_exception_type((JobError, UserError)), wait=_BACKOFF, before_sleep=_log_retry
        )
        while self._anchor_requested.wait():
            retrying(self._anchor_once)

    def _anchor_once(self) -> None:
        self._anchor_requested.clear()
        log.info("Anchored block %d, %s", *anchor_head(self._client, self._evm, self._account))


def _log_retry(state: RetryCallState) -> None:
    error = state.outcome and state.outcome.exception()
    log.warning("The ledger was not anchored; the next try is in %.0f s. %s", state.upcoming_sleep, error)
