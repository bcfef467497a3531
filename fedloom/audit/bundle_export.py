"""Export of a job's audit bundle from an organisation's own peers and blob stores."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedloom.audit import bundle
from fedloom.common.errors import UserError
from fedloom.common.files import copy_private_file, create_private_directory, open_private_file, write_atomically
from fedloom.ledger.blocks import compute_block_hash
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.records import FinalRound
from fedloom.ledger.signatures import Signer
from fedloom.ledger.store.blob_store import MODELS, BlobKey, BlobStore, get_updates_namespace
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.reveals import list_revealed_digests


@dataclass(frozen=True)
class ExportSummary:
    """The result of `export`."""

    head: str
    """The hash of the last block of the main channel."""
    round_count: int
    """The number of final rounds, not counting round 0."""
    missing_file_count: int
    """The number of files that no store had and that no receipt covers. The audit reports the first of them."""


def export(contract: Contract, directory: Path, stores: Sequence[BlobStore | StoreClient]) -> ExportSummary:
    """Write the job's current bundle to `directory`, replacing any older bundle there.

    Each file comes from the first of `stores` that has it. The bundle includes every commit that the client of
    `contract` has observed, and every block that any reachable peer of its organisation has.
    """
    client, profile = contract.client, contract.client.profile
    if (role := profile.connection.role) != "admin":
        raise UserError(
            f"A bundle contains the members' raw updates, so role {role} may not export it. Use an admin's identity."
        )
    last_blocks = {MAIN_CHANNEL: _get_last_block_number(client, MAIN_CHANNEL)}
    proposal = contract.get_job().proposal
    job_spec = JobSpec.from_proposal(proposal)
    with _replace_directory(directory) as staging_directory:
        copier, copied_round_count = _RoundFileCopier(contract, stores, staging_directory, job_spec), 0
        while True:
            final_round_count = contract.get_status().job.round_number
            new_rounds = map(contract.get_final_round, range(copied_round_count, final_round_count))
            incomplete_round_count = sum(not copier.copy_round(round_record) for round_record in new_rounds)
            copied_round_count = final_round_count
            if not incomplete_round_count:
                break
            # The receipt for a file that was deleted meanwhile is in a later block, which may follow further rounds.
            last_blocks[MAIN_CHANNEL] = _get_last_block_number(client, MAIN_CHANNEL)
        if proposal.pool.enabled:
            last_blocks[POOL_CHANNEL] = _get_last_block_number(client, POOL_CHANNEL)
        heads = {
            channel: _copy_blocks(client, channel, last_block, staging_directory)
            for channel, last_block in last_blocks.items()
        }
        _write_manifest(contract, heads, staging_directory)
    return ExportSummary(heads[MAIN_CHANNEL].hash, max(copied_round_count - 1, 0), copier.missing_file_count)


class _RoundFileCopier:
    """Copies only models, the layout, reports, permitted updates and reveals, so never the pool's samples or keys."""

    def __init__(
        self, contract: Contract, stores: Sequence[BlobStore | StoreClient], directory: Path, job_spec: JobSpec
    ) -> None:
        self._contract, self._stores, self._directory, self._job_spec = contract, stores, directory, job_spec
        self.missing_file_count = 0

    def copy_round(self, round_record: FinalRound) -> bool:
        """Copy a final round's files. Return False if one was missing, or if this organisation discarded the round."""
        contract, round_number, outcome = self._contract, round_record.round_number, round_record.result
        model_digests = outcome.model_digest, outcome.report_digest if round_number else self._job_spec.layout_digest
        files = [(MODELS, digest, bundle.get_model_path(digest)) for digest in model_digests]
        is_discarded = contract.organisation in round_record.discarded
        if not is_discarded:
            files += [
                (get_updates_namespace(round_number), digest, bundle.get_update_path(round_number, digest))
                for digest in self._list_update_digests(round_record)
            ]
        missing_count = sum(
            not self._copy_file(BlobKey(contract.job_name, namespace, digest), self._directory / path)
            for namespace, digest, path in files
        )
        if missing_count and not round_record.discarded:
            # An aggregator commits its receipt before it deletes, but possibly through another peer.
            contract.client.get_head(MAIN_CHANNEL, all_peers=True)
            if not contract.get_final_round(round_number).discarded:
                self.missing_file_count += missing_count
        return not (missing_count or is_discarded)

    def _list_update_digests(self, round_record: FinalRound) -> list[str]:
        submissions, permitted = round_record.submissions, round_record.permitted
        digests = [submission.digest for submission in submissions if submission.client_index in permitted]
        if round_record.round_number and self._job_spec.privacy.secret_shared:
            digests += list_revealed_digests(self._contract.get_reveals(round_record.round_number))
        return digests

    def _copy_file(self, key: BlobKey, path: Path) -> bool:
        create_private_directory(path.parent)
        return path.exists() or any(self._copy_from_store(store, key, path) for store in self._stores)

    def _copy_from_store(self, store: BlobStore | StoreClient, key: BlobKey, path: Path) -> bool:
        if isinstance(store, BlobStore):
            return (source := store.find_blob(key)) is not None and _link_or_copy(source, path)
        try:
            content = store.get_blob(key, self._job_spec.max_file_bytes)
        except StoreError:
            if not store.is_reachable():
                raise
            return False
        with open_private_file(path) as file:
            file.write(content)
        return True


def _get_last_block_number(client: Client, channel: str) -> int:
    """Return the highest block number among the organisation's peers. Later reads of `client` are at or after it."""
    return client.get_head(channel, all_peers=True).block_number


def _link_or_copy(source: Path, path: Path) -> bool:
    try:
        os.link(source, path)
    except FileNotFoundError:  # The store deleted it after the lookup.
        return False
    except OSError:  # Another file system, or one without hard links.
        copy_private_file(source, path)
    return True


def _copy_blocks(client: Client, channel: str, last_block_number: int, directory: Path) -> bundle.ChainHead:
    with open_private_file(directory / bundle.BLOCK_FILES[channel]) as file:
        for block_number in range(last_block_number + 1):
            bundle.write_block(file, block := client.block(channel, block_number))
    return bundle.ChainHead(block=block.header.number, hash=compute_block_hash(block.header).hex())


def _write_manifest(contract: Contract, heads: dict[str, bundle.ChainHead], directory: Path) -> None:
    profile, organisation = contract.client.profile, contract.organisation
    manifest = bundle.Manifest(
        job=contract.job_name, heads=heads, organisation=organisation, certificate=profile.certificate.decode()
    )
    content = manifest.model_dump_json(indent=2).encode()
    write_atomically(directory / bundle.MANIFEST_FILE, content)
    signature = Signer(organisation, profile.certificate, profile.key).sign_message(content)
    write_atomically(directory / bundle.SIGNATURE_FILE, signature)


@contextmanager
def _replace_directory(directory: Path) -> Iterator[Path]:
    """Yield a private staging directory that replaces `directory` if the block succeeds."""
    directory = directory.resolve()
    if directory.exists() and not _is_replaceable(directory):
        raise UserError(f"{directory} contains something other than a bundle. Pass a new directory.")
    staging, replaced = (directory.with_name(f".{directory.name}.{suffix}") for suffix in ("partial", "replaced"))
    for stale in (staging, replaced):
        shutil.rmtree(stale, ignore_errors=True)
    create_private_directory(staging)
    try:
        yield staging
        if directory.exists():
            directory.rename(replaced)
        staging.rename(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def _is_replaceable(directory: Path) -> bool:
    if not directory.is_dir():
        return False
    names = {entry.name for entry in directory.iterdir()}
    return not names or {bundle.MANIFEST_FILE} <= names <= bundle.TOP_LEVEL_ENTRIES
