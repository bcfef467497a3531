"""Recomputation of each attested round, with one round's files in memory at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fedloom.aggregation import (
    AggregationReport,
    Participation,
    PlaintextUpdates,
    RoundUpdates,
    ServerState,
    compute_round,
)
from fedloom.aggregation.report_encoding import is_same_report
from fedloom.aggregation.rules import get_rules
from fedloom.audit.bundle import BundleReader, get_model_path, get_update_path
from fedloom.audit.calls import SignedCall
from fedloom.audit.errors import AuditError, require_true
from fedloom.audit.job_history import JobHistory
from fedloom.audit.quorums import AttestedRound
from fedloom.audit.secure_replay import SecretSharedReader, list_revealed_files
from fedloom.protocol.job_spec import JobSpec
from fedloom.tensors import weights
from fedloom.tensors.update import Update, decode_update, find_update_error, make_label
from fedloom.tensors.weights import Layout, Weights


class PlaintextReader:
    """Reads the rounds of a job whose updates are not secret-shared. It has the methods of `SecretSharedReader`."""

    def decode_update(
        self, state: ServerState, content: bytes, label: bytes, sample_count: int
    ) -> tuple[Update, str | None]:
        """Return the update in a submitted file, and its rejection reason if it is invalid."""
        update = decode_update(state.layout, state.model, content, label, sample_count)
        return update, find_update_error(state.layout, state.model, update)

    def collect_updates(
        self, state: ServerState, attested: AttestedRound, updates: Mapping[int, Update], participation: Participation
    ) -> RoundUpdates:
        """Return the input of `compute_round`, from the permitted updates."""
        return PlaintextUpdates(state.layout, updates, participation)


class RoundReplay:
    """Advances a job's server state round by round, under the rules version that its proposal names."""

    def __init__(self, bundle: BundleReader, history: JobHistory, job_spec: JobSpec) -> None:
        proposal = history.proposal
        self._bundle, self._job_name = bundle, proposal.job_name
        self._job, self._max_file_bytes = job_spec.to_job(), job_spec.max_file_bytes
        self._client_organisations = {node.client_index: node.organisation for node in history.participants}
        model = self._read_model(proposal.model_digest, "The starting model")
        with _convert_content_errors(location := "The model's layout"):
            layout = Layout.model_validate_json(self._read_model_file(job_spec.layout_digest, location))
            self._state = ServerState.from_report(layout, model, None, proposal.rules_version)
            self._reader = (
                SecretSharedReader(bundle, history, job_spec, self._state)
                if job_spec.privacy.secret_shared
                else PlaintextReader()
            )

    def has_updates(self, attested: AttestedRound) -> bool:
        """Return whether the bundle has every file that `recompute_round` needs as input."""
        digests = [call.update_digest for call in attested.permitted_submissions] + list_revealed_files(attested)
        return all(self._bundle.has_file(get_update_path(attested.number, digest)) for digest in digests)

    def recompute_round(self, attested: AttestedRound) -> AggregationReport:
        """Compute the next round, verify that the result is what the quorum signed, and return its report."""
        # Check 11: `compute_round` gives the signed model, bit for bit, and the signed aggregation report.
        location, outcome = attested.location, attested.outcome
        updates = {call.client_index: self._read_update(call) for call in attested.permitted_submissions}
        digests = {call.client_index: call.update_digest for call in attested.calls["Submit"]}
        with _convert_content_errors(location):
            participation = Participation.from_submissions(self._client_organisations, attested.selected, digests)
            round_updates = self._reader.collect_updates(self._state, attested, updates, participation)
            state, report = compute_round(self._job, self._state, round_updates)
            computed_report = report.to_bytes()
        signers = ", ".join(attested.agreed)
        model_digest = weights.compute_digest(*weights.to_chunks(state.model))
        reason = f"{signers} signed the model {outcome.model_digest}, but the rules give {model_digest}"
        require_true(model_digest == outcome.model_digest, location, reason)
        reason = f"{signers} signed another aggregation report than the rules give"
        is_available = self._bundle.has_file(get_model_path(outcome.report_digest))
        require_true(is_available or weights.compute_digest(computed_report) == outcome.report_digest, location, reason)
        signed_report = self._read_model_file(outcome.report_digest, f"{location}, the aggregation report")
        require_true(is_same_report(signed_report, computed_report), location, reason)
        self._read_model_file(model_digest, f"{location}, the model")
        self._state = state
        return report

    def load_attested_result(self, attested: AttestedRound) -> AggregationReport:
        """Continue from the signed model and report of a round whose updates were deleted, and return the report.

        Any permitted update that is still in the bundle must be valid.
        """
        for call in attested.permitted_submissions:
            if self._bundle.has_file(get_update_path(attested.number, call.update_digest)):
                self._read_update(call)
        model = self._read_model(attested.outcome.model_digest, f"{attested.location}, the model")
        with _convert_content_errors(location := f"{attested.location}, the aggregation report"):
            content = self._read_model_file(attested.outcome.report_digest, location)
            report = AggregationReport.from_bytes(content)
            if report.format != (expected_format := get_rules(self._state.rules_version).report_format):
                raise ValueError(f"its format is {report.format}, not {expected_format}")
            self._state = ServerState.from_report(self._state.layout, model, report, self._state.rules_version)
        return report

    def _read_model_file(self, digest: str, location: str) -> bytes:
        return self._bundle.read_verified_file(get_model_path(digest), self._max_file_bytes, location)

    def _read_model(self, digest: str, location: str) -> Weights:
        with _convert_content_errors(location):
            return weights.from_bytes(self._read_model_file(digest, location))

    def _read_update(self, submission: SignedCall) -> Update:
        round_number, client_index = submission.round_number, submission.client_index
        location = f"Round {round_number}, the update of client {client_index}"
        path = get_update_path(round_number, submission.update_digest)
        content = self._bundle.read_verified_file(path, self._max_file_bytes, location)
        with _convert_content_errors(location):
            label = make_label(self._job_name, round_number, client_index)
            update, rejection_reason = self._reader.decode_update(self._state, content, label, submission.sample_count)
        require_true(not rejection_reason, location, f"a quorum permitted it, but {rejection_reason}")
        return update


@contextmanager
def _convert_content_errors(location: str) -> Iterator[None]:
    """Raise `AuditError` for unusable content: a dishonest quorum can sign the digest of a malformed file."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise AuditError(location, f"a quorum signed it, but it cannot be used ({str(error)!r:.200})") from None
