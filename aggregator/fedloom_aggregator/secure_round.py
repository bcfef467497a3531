"""An organisation's work in a secret-shared job. Every step needs all three organisations, so none has a timeout."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

from fedloom.aggregation import RoundUpdates, ServerState
from fedloom.aggregation.secure import keys
from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.secret_sharing import SecretShares, decode_shared_update
from fedloom.aggregation.secure.share_holder import ShareHolder
from fedloom.aggregation.secure.transcript import REVEAL_STEPS, DisputeError, RevealedRound
from fedloom.common.errors import UserError
from fedloom.ledger.contract import Contract
from fedloom.ledger.records import JobRecord, RoundRecord, Submission
from fedloom.ledger.store.blob_store import BlobKey, get_updates_namespace
from fedloom.protocol.reveals import Reveals, list_revealed_digests, read_public_keys
from fedloom.service.job_context import JobContext
from fedloom.tensors.update import Update, make_label
from fedloom.tensors.weights import Weights
from fedloom_aggregator.blob_fetcher import BlobFetcher
from fedloom_aggregator.held_out_evaluator import HeldOutEvaluator
from fedloom_aggregator.round_processor import RoundProcessor


class _CachedRound(NamedTuple):
    round_number: int
    revealed: RevealedRound
    reveals: Reveals
    """The dict that `revealed` reads. Later steps' reveals are added to it in place."""


class SecureRoundProcessor(RoundProcessor):
    """A `RoundProcessor` that holds two shares of each update, and reveals only what `REVEAL_STEPS` lists."""

    def __init__(
        self, contract: Contract, context: JobContext, blob_fetcher: BlobFetcher, evaluator: HeldOutEvaluator
    ) -> None:
        super().__init__(contract, context, blob_fetcher, evaluator)
        self._organisations = context.record.members
        if len(self._organisations) != 3:
            raise UserError(
                f"Job {contract.job_name} is secret-shared, but started without one of its three organisations. "
                "Cancel it, and propose it again."
            )
        self._organisation_index = self._organisations.index(contract.organisation)
        self._grouping = TensorGrouping(context.torch_model.layout, context.torch_model.get_weights())
        self._grouping.check_model_size(context.job.clients_per_round)
        self._private_key = keys.derive_job_key(contract.client.profile.key, contract.job_name)
        self._shares: dict[tuple[int, int], tuple[Update, SecretShares]] = {}
        """Each update's metadata and shares, by round number and client index, from the ballot to the attestation."""
        self._cached_round: _CachedRound | None = None

    def advance_reveals(self, job: JobRecord, round_record: RoundRecord) -> bool:
        """Cast the ballot or reveal the next step. Return whether all three organisations have revealed every step."""
        contract, organisation, round_number = self._contract, self._contract.organisation, round_record.round_number
        reveals, is_running = contract.get_reveals(round_number), job.phase == "running"
        reveal_value = partial(
            contract.reveal_value, round_number, round_record.quorum_certificate, closed_by=round_record.closed_by
        )
        if round_number and is_running and organisation not in round_record.ballots:
            self._evict_rounds(round_number - 1)
            seeds = self._compute_reveal(round_record, "coins", reveals)
            with ThreadPoolExecutor(1) as executor:
                pending_reveal = executor.submit(reveal_value, step="coins", value=seeds)
                self.validate_updates(round_record)
                pending_reveal.result()
            return False
        for step in REVEAL_STEPS if round_number else ("key",):
            if step == "projections" and len(round_record.ballots) < len(self._organisations):
                return False
            if is_running and organisation not in reveals[step]:
                reveal_value(step=step, value=self._compute_reveal(round_record, step, reveals))
                return False
            if len(reveals[step]) < len(self._organisations):
                return False
        return True

    def replicate_updates(self, round_record: RoundRecord) -> None:
        """Store the round's permitted updates, and also its revealed files, which an audit needs."""
        super().replicate_updates(round_record)
        if not (round_number := round_record.round_number):
            return
        for digest in list_revealed_digests(self._contract.get_reveals(round_number)):
            if not self._blob_fetcher.blob_store.has_blob(self._get_reveal_key(round_number, digest)):
                self._fetch_revealed_file(round_number, digest, [])

    def _load_updates(self, round_record: RoundRecord, state: ServerState) -> RoundUpdates:
        revealed = self._load_revealed_round(round_record, self._contract.get_reveals(round_record.round_number))
        self._evict_rounds(round_record.round_number)
        with self._report_disputes(round_record.round_number):
            return revealed.read_updates()

    def _compute_reveal(self, round_record: RoundRecord, step: str, reveals: Reveals) -> str:
        """Return the value to record for `step`: the public key, the random seeds, or the digest of a stored file."""
        if step == "key":
            return keys.get_public_key(self._private_key).hex()
        round_number = round_record.round_number
        holder = ShareHolder(
            self._organisation_index, self._private_key, self._public_keys, round_number, self._grouping
        )
        if step == "coins":
            return holder.derive_random_seeds().hex()
        revealed = self._load_revealed_round(round_record, reveals)
        with self._report_disputes(round_number):
            client_indices = revealed.client_indices if step == "projections" else revealed.bounded_indices
            shares = [self._shares[round_number, client_index][1] for client_index in client_indices]
            if step == "projections":
                content = holder.compute_projections(shares, revealed.projection_seed)
            elif step == "grams":
                content = holder.compute_grams(shares)
            else:
                content = holder.compute_weighted_sum(shares, revealed.sum_weights)
        namespace = get_updates_namespace(round_number)
        return self._blob_fetcher.blob_store.add_blob(self._contract.job_name, namespace, content)

    @contextmanager
    def _report_disputes(self, round_number: int) -> Iterator[None]:
        """Convert a DisputeError into a UserError that tells the operator what to do."""
        try:
            yield
        except DisputeError as error:
            raise UserError(
                f"Job {self._contract.job_name} cannot continue: in round {round_number} {error}. An organisation is "
                "faulty or dishonest. Cancel the job."
            ) from None

    def _load_revealed_round(self, round_record: RoundRecord, reveals: Reveals) -> RevealedRound:
        round_number, organisations = round_record.round_number, self._organisations
        if self._cached_round and self._cached_round.round_number == round_number:
            self._cached_round.reveals.update(reveals)
            return self._cached_round.revealed

        def read_reveal(step: str, organisation: str) -> bytes:
            value = reveals[step][organisation]
            if step == "coins":
                return bytes.fromhex(value)
            return self._fetch_revealed_file(round_number, value, [organisation])

        state, permitted = self._load_state(round_record), set(round_record.permitted)
        disputed = {index for ballot in round_record.ballots.values() for index in ballot.refused if index in permitted}
        metadata = {
            submission.client_index: self._fetch_update(round_record, submission, state.model, organisations)
            for submission in round_record.submissions
            if submission.client_index in permitted and submission.client_index not in disputed
        }
        job, participation = self._context.job, self._get_participation(round_record)
        revealed = RevealedRound(
            job, state, self._grouping, organisations, participation, metadata, disputed, read_reveal
        )
        self._cached_round = _CachedRound(round_number, revealed, reveals)
        return revealed

    def _get_reveal_key(self, round_number: int, digest: str) -> BlobKey:
        return BlobKey(self._contract.job_name, get_updates_namespace(round_number), digest)

    def _fetch_revealed_file(self, round_number: int, digest: str, preferred_holders: list[str]) -> bytes:
        key, holders = self._get_reveal_key(round_number, digest), preferred_holders + self._organisations
        return self._blob_fetcher.fetch_bytes(key, self._context.job_spec.max_file_bytes, dict.fromkeys(holders))

    def _fetch_update(
        self,
        round_record: RoundRecord,
        submission: Submission,
        previous_model: Weights,
        holders: list[str],
        retry_until: float = 0,
    ) -> Update:
        """Return only the update's metadata, after verifying this organisation's shares against their commitments."""
        if (key := (round_record.round_number, submission.client_index)) not in self._shares:
            blob_key, max_bytes = self._get_update_key(round_record, submission), self._context.job_spec.max_file_bytes
            content = self._blob_fetcher.fetch_bytes(blob_key, max_bytes, holders, retry_until)
            label = make_label(self._contract.job_name, *key)
            shared = decode_shared_update(self._grouping, previous_model, content, label, submission.sample_count)
            self._shares[key] = shared.metadata, shared.decrypt_shares(self._organisation_index, self._private_key)
        return self._shares[key][0]

    def _evict_rounds(self, last_round_number: int) -> None:
        """Drop the cached reveals, and the shares of all rounds up to `last_round_number`."""
        self._cached_round = None
        for key in [key for key in self._shares if key[0] <= last_round_number]:
            del self._shares[key]

    @cached_property
    def _public_keys(self) -> list[bytes]:
        public_keys = read_public_keys(self._contract, self._organisations)
        if public_keys[self._organisation_index] != keys.get_public_key(self._private_key):
            raise UserError(
                f"Job {self._contract.job_name}'s shares are encrypted for the key that this aggregator had at its "
                "start. Restore that identity, or cancel the job."
            )
        return public_keys
