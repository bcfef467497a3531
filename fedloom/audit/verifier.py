"""Offline verification of an audit bundle. It needs no network, torch or training data.

A comment "Check N" marks the code that executes each of these checks:

 1. The genesis blocks name the root certificates that the auditor trusts (here).
 2. Each block extends the hash chain and is signed by an orderer (`channel_replay`).
 3. The required admins signed each configuration update and approved each chaincode definition (`channel_replay`).
 4. Each transaction's validity is recomputed, and only valid transactions count (`channel_replay`).
 5. Each write to the job is a call by an authorised caller, and the job started on its approvals (`calls`,
    `job_history`).
 6. Each chain ends at the head in the manifest, which a member's admin signed (here).
 7. Each round was closed, permitted and attested by the chaincode's rules (`quorums`).
 8. The job has a quorum-signed termination, or the chain reaches the auditor's head or anchors (here).
 9. Each round's clients are those that the job's seed selects (here).
10. The pool's contributions were given as offered, and a quorum accepted them and signed its digest (here, `pool`).
11. Recomputing each round gives the signed model and aggregation report (`round_replay`).

If none fails, `statements` decides what is missing, and so whether the audit is verified or incomplete.
"""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from fabric_protos.msp.identities_pb2 import SerializedIdentity

from fedloom.aggregation.rules import get_rules
from fedloom.audit import pool
from fedloom.audit.bundle import (
    BLOCK_FILES,
    MANIFEST_FILE,
    SIGNATURE_FILE,
    TOP_LEVEL_ENTRIES,
    BundleReader,
    format_block_location,
)
from fedloom.audit.calls import CallIndex, parse_job_transaction
from fedloom.audit.channel_replay import ChannelReplay
from fedloom.audit.errors import AuditError, require_true
from fedloom.audit.influence import InfluenceTracker
from fedloom.audit.job_history import JobHistory
from fedloom.audit.quorums import AttestedRound, iterate_attested_rounds
from fedloom.audit.result import Audit
from fedloom.audit.round_replay import RoundReplay
from fedloom.audit.statements import Observations, add_statements
from fedloom.audit.trust import Anchors, RootId, compute_fingerprint, identify_roots
from fedloom.common.errors import UserError
from fedloom.job import BaseJob
from fedloom.ledger.channel import identify_signer
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.protocol.job_spec import JobSpec


def verify(directory: Path, *, roots: Sequence[bytes] = (), head: str = "", anchors: Anchors | None = None) -> Audit:
    """Audit the bundle in `directory`. An error inside the bundle raises nothing: it becomes the result's `failure`.

    `roots` are the trusted PEM root certificates; without them the bundle's own are trusted. `head` is the hash of a
    block that the main channel must contain. A job that has not terminated fails without `head` or `anchors`. The
    result's `status` is "verified" only with `roots`.
    """
    if not any((directory / name).is_file() for name in TOP_LEVEL_ENTRIES):
        raise UserError(
            f"{directory} is not an audit bundle. Pass the directory that `run` or `export` wrote, such as OUT/audit. "
            "Extract a ZIP file first."
        )
    if head and not re.fullmatch("[0-9a-fA-F]{64}", head := head.removeprefix("0x")):
        raise UserError("The head must be a block hash of 64 hex digits. `fedloom export` prints it.")
    audit = Audit(roots_given=bool(roots), missing=[])
    with ExitStack() as stack:
        try:
            _Verifier(BundleReader(directory), audit, identify_roots(roots), stack).run_checks(head.lower(), anchors)
        except AuditError as error:
            audit.failure = str(error)
    return audit


class _Verifier:
    """Runs the checks on one bundle and fills in `audit`. The first failed check raises `AuditError`."""

    def __init__(self, bundle: BundleReader, audit: Audit, trusted_roots: set[RootId], stack: ExitStack) -> None:
        self._bundle, self._audit, self._trusted_roots, self._stack = bundle, audit, trusted_roots, stack
        self._manifest, self._manifest_bytes, self._manifest_signature = bundle.read_manifest()
        self._calls = CallIndex(self._manifest.job, self._open_database())
        self._history: JobHistory | None = None
        self._observations = Observations()
        audit.job = self._manifest.job

    def run_checks(self, head: str, anchors: Anchors | None) -> None:
        audit = self._audit
        main_channel = self._replay_channel(MAIN_CHANNEL)
        audit.head, audit.ledger = main_channel.head.hash, main_channel.channel.consensus
        # Check 1: every trusted root belongs to some configuration of this ledger.
        for name, _ in sorted(self._trusted_roots - main_channel.all_roots):
            raise AuditError("The roots", f"the one given for {name!r} is in no configuration of this ledger")
        self._check_manifest_signature(main_channel)
        if not (history := self._history):
            raise AuditError(MANIFEST_FILE, f"the chain holds no job {audit.job}")
        if history.proposal.pool.enabled:
            self._replay_channel(POOL_CHANNEL)
        audit.record_job(history)
        job_spec = _read_job_spec(history)
        last_round_number = self._check_completeness(history, main_channel, head, anchors)
        influence = InfluenceTracker(history, job_spec.to_job(), main_channel)
        self._check_rounds(history, job_spec, last_round_number, influence)
        for name, exclusions in influence.exclusions.items():
            audit.organisations[name].one_sided_exclusions = dict(sorted(exclusions.items()))
        if audit.ending and history.proposal.pool.enabled:
            self._observations.unpurged_clients = pool.list_unpurged_clients(history)
        add_statements(audit, self._observations, influence, history, job_spec)

    def _open_database(self) -> sqlite3.Connection:
        """Open a temporary database, which SQLite keeps on disk beyond a small cache."""
        return self._stack.enter_context(closing(sqlite3.connect("")))

    def _replay_channel(self, channel: str) -> ChannelReplay:
        blocks = self._bundle.read_blocks(channel)
        replay = ChannelReplay(channel, next(blocks), self._open_database())
        self._check_genesis_roots(channel, replay.genesis_roots)
        for position, result in replay.replay_blocks(blocks):
            if not (transaction := parse_job_transaction(self._audit.job, channel, position, result)):
                continue
            if self._history:
                self._history.apply_transaction(transaction)
            else:
                self._history = JobHistory(transaction, self._calls)
        self._check_manifest_head(channel, replay)
        self._audit.changes += replay.changes
        self._observations.channels.append(replay)
        return replay

    def _check_genesis_roots(self, channel: str, genesis_roots: set[RootId]) -> None:
        # Check 1: the genesis block has only trusted roots, and the same ones on both channels.
        audit, location = self._audit, format_block_location(channel, 0)
        if channel == MAIN_CHANNEL:
            audit.roots, audit.fingerprint = sorted(genesis_roots), compute_fingerprint(genesis_roots)
        for name, _ in sorted(genesis_roots - (self._trusted_roots or set(audit.roots))):
            raise AuditError(location, f"its root certificate for {name!r} is not a trusted one")
        require_true(sorted(genesis_roots) == audit.roots, location, "it begins another consortium's channel")

    def _check_manifest_head(self, channel: str, replay: ChannelReplay) -> None:
        # Check 6: the chain ends at the head in the manifest.
        if not (expected := self._manifest.heads.get(channel)):
            raise AuditError(MANIFEST_FILE, f"it names no head of channel {channel}")
        actual, location = replay.head, BLOCK_FILES[channel]
        if actual.block < expected.block:
            raise AuditError(
                location,
                f"it is cut short after block {actual.block}; {MANIFEST_FILE} says that it ends with block "
                f"{expected.block}",
            )
        reason = f"it ends with block {actual.block}, which is not the head in {MANIFEST_FILE}"
        require_true(actual == expected, location, reason)

    def _check_manifest_signature(self, main_channel: ChannelReplay) -> None:
        # Check 6: a member's admin signed the manifest.
        manifest, roots = self._manifest, main_channel.channel.organisations
        identity = SerializedIdentity(mspid=manifest.organisation, id_bytes=manifest.certificate.encode())
        signer = identify_signer(roots, identity.SerializeToString(), self._manifest_bytes, self._manifest_signature)
        if not signer or signer.unit != "admin":
            raise AuditError(MANIFEST_FILE, f"{SIGNATURE_FILE} is not the signature of a member's admin on it")
        self._audit.exporter = f"{signer.name} of {signer.organisation}"

    def _check_completeness(
        self, history: JobHistory, main_channel: ChannelReplay, head: str, anchors: Anchors | None
    ) -> int:
        """Recount every round's votes, verify that the chain is not truncated, and return the last attested round."""
        observations, proposal_block = self._observations, history.propose_call.position.block_number
        unmatched_anchor = self._match_anchors(main_channel, anchors) if anchors else None
        last_round_number, last_job_block, terminations = 0, proposal_block, history.find_early_terminations()
        for attested in iterate_attested_rounds(history):
            last_round_number, last_job_block = attested.number, attested.outcome.position.block_number
            if last_job_block <= observations.last_anchored_block:
                observations.anchored_round_count = last_round_number
            if last_round_number == history.proposal.rounds:
                terminations["rounds"] = attested.outcome.position

        # Check 8: any prefix of a chain is a valid chain, so a termination, a head or an anchor must bound it.
        self._audit.ending = next(iter(terminations), "")
        if terminations:
            last_job_block = max(last_job_block, min(terminations.values()).block_number)
        observations.is_fully_anchored = bool(terminations) and observations.last_anchored_block >= last_job_block
        if unmatched_anchor and not observations.is_fully_anchored:
            advice = "History was rewritten, or the bundle is older than that anchor and must be exported again"
            raise AuditError(unmatched_anchor, f"the bundle has no block with its hash. {advice}")
        if head:
            observations.head_block = main_channel.find_block_number(head)
            reason = f"no block has the hash {head}; the chain is short or another"
            require_true(observations.head_block is not None, "The head", reason)
        if not terminations and max(observations.head_block or 0, observations.last_anchored_block) < proposal_block:
            advice = "If the job is still running, pass the head hash that your own peer gives as --head"
            reason = f"it may be truncated: it stops after round {last_round_number}, without a quorum-signed end"
            raise AuditError(BLOCK_FILES[MAIN_CHANNEL], f"{reason}. {advice}")
        return last_round_number

    def _match_anchors(self, main_channel: ChannelReplay, anchors: Anchors) -> str | None:
        """Look up the anchors in order, and return the location of the first one that matches no block, if any."""
        observations, anchor_count = self._observations, 0
        observations.anchor_source = anchors.source
        for anchor_count, block_hash in enumerate(anchors.hashes, 1):
            if (block_number := main_channel.find_block_number(block_hash)) is None:
                return f"Anchor {anchor_count} of {anchors.source}, {block_hash}"
            observations.last_anchored_block = max(observations.last_anchored_block, block_number)
        require_true(anchor_count, "The anchors", f"{anchors.source} has written none")
        return None

    def _check_rounds(
        self, history: JobHistory, job_spec: JobSpec, last_round_number: int, influence: InfluenceTracker
    ) -> None:
        audit, observations, job, replay = self._audit, self._observations, job_spec.to_job(), None
        for attested in iterate_attested_rounds(history):
            self._check_client_sampling(job, job_spec.rules_version, attested)
            if not replay:  # Round 0 attests the initial model and the pool.
                replay = RoundReplay(self._bundle, history, job_spec)
                self._check_pool(history, attested)
                audit.record_round(attested, None)
                continue
            has_receipt = bool(attested.calls["Discard"])
            is_retained = job.federation.is_round_retained(attested.number, last_round_number + 1)
            if has_receipt and is_retained:
                observations.rounds_discarded_early.add_round(attested.number)
            if has_receipt and not is_retained and not replay.has_updates(attested):
                report = replay.load_attested_result(attested)
                observations.rounds_not_recomputed.add_round(attested.number)
            else:
                report = replay.recompute_round(attested)
                audit.recomputed += 1
            audit.record_round(attested, report)
            influence.record_round(attested, report)

    def _check_client_sampling(self, job: BaseJob, rules_version: int, attested: AttestedRound) -> None:
        # Check 9: the quorum selected the next round's clients as the seed does. An experiment substitutes its
        # attackers for sampled clients, so a substitution leaves the audit incomplete. Any other difference fails.
        next_round_number, participants = attested.number + 1, self._audit.contributors
        organisations = {client_index: client.organisation for client_index, client in participants.items()}
        sample_clients = get_rules(rules_version).sample_clients
        expected = sample_clients(job, next_round_number, organisations) if attested.number < job.rounds else []
        selected = attested.outcome.next_selected
        is_possible = len(set(selected) & participants.keys()) == len(selected) == len(expected)
        reason = f"its quorum selected clients {selected}, but sampling gives {expected}"
        require_true(is_possible, attested.location, reason)
        if substituted := set(selected) - set(expected):
            self._observations.rounds_with_substitutes.add_round(next_round_number)
            self._observations.substituted_clients |= substituted

    def _check_pool(self, history: JobHistory, round_zero: AttestedRound) -> None:
        # Check 10: round 0 attests a pool digest exactly if the job has a pool, and its contributions are complete.
        is_enabled, pool_digest = history.proposal.pool.enabled, round_zero.outcome.pool_digest
        reason = "its quorum and the job differ on whether it has a pool"
        require_true(bool(pool_digest) == is_enabled, round_zero.location, reason)
        if is_enabled:
            self._audit.pool = pool_digest
            for client_index, sample_count in pool.verify_contributions(history).items():
                self._audit.contributors[client_index].pool_samples = sample_count


def _read_job_spec(history: JobHistory) -> JobSpec:
    try:
        return JobSpec.from_proposal(history.proposal)
    except UserError as error:
        raise AuditError(history.propose_call.location, error) from None
