"""The inputs of a secret-shared round, rebuilt from the values that its three organisations revealed."""

from collections.abc import Mapping, Sequence

from fedloom.aggregation import Participation, RoundUpdates, ServerState
from fedloom.aggregation.secure.grouping import TensorGrouping, find_metadata_error
from fedloom.aggregation.secure.secret_sharing import decode_shared_update
from fedloom.aggregation.secure.transcript import REVEAL_STEPS, RevealedRound
from fedloom.audit.bundle import BundleReader, get_update_path
from fedloom.audit.calls import SignedCall
from fedloom.audit.errors import require_true
from fedloom.audit.job_history import JobHistory
from fedloom.audit.quorums import AttestedRound
from fedloom.protocol.job_spec import JobSpec
from fedloom.tensors.update import Update

_ORGANISATION_COUNT = 3
_SEED_STEP, *_FILE_STEPS = REVEAL_STEPS
"""The ledger holds the first step's random seeds themselves, and the digests of the other steps' files."""


class SecretSharedReader:
    """Reads the rounds of a secret-shared job. Of an update, an auditor can read only the metadata."""

    def __init__(self, bundle: BundleReader, history: JobHistory, job_spec: JobSpec, state: ServerState) -> None:
        self._bundle, self._job, self._max_file_bytes = bundle, job_spec.to_job(), job_spec.max_file_bytes
        self._members, self._grouping = history.members, TensorGrouping(state.layout, state.model)

    def decode_update(
        self, state: ServerState, content: bytes, label: bytes, sample_count: int
    ) -> tuple[Update, str | None]:
        """Return the metadata in a submitted file, and its rejection reason if it is invalid."""
        metadata = decode_shared_update(self._grouping, state.model, content, label, sample_count).metadata
        return metadata, find_metadata_error(metadata)

    def collect_updates(
        self, state: ServerState, attested: AttestedRound, updates: Mapping[int, Update], participation: Participation
    ) -> RoundUpdates:
        """Return the input of `compute_round`, from the permitted updates' metadata and the round's reveals."""
        reveals = {
            step: {call.organisation: call for call in attested.calls["Open"] if call.step == step}
            for step in REVEAL_STEPS
        }
        _check_reveal_order(attested, reveals)

        def read_reveal(step: str, organisation: str) -> bytes:
            value = reveals[step][organisation].value
            if step == _SEED_STEP:
                return bytes.fromhex(value)
            path, description = get_update_path(attested.number, value), f"{attested.location}, {organisation}'s {step}"
            return self._bundle.read_verified_file(path, self._max_file_bytes, description)

        disputed = {index for ballot in attested.calls["Permit"] for index in ballot.refused if index in updates}
        metadata = {index: update for index, update in updates.items() if index not in disputed}
        return RevealedRound(
            self._job, state, self._grouping, self._members, participation, metadata, disputed, read_reveal
        ).read_updates()


def list_revealed_files(attested: AttestedRound) -> list[str]:
    """Return the digests of the files that a round revealed. A plaintext round has none."""
    return [call.value for call in attested.calls["Open"] if call.step in _FILE_STEPS]


def _check_reveal_order(attested: AttestedRound, reveals: Mapping[str, Mapping[str, SignedCall]]) -> None:
    """Verify that all organisations revealed every step, each only after the calls that fix its inputs."""
    ballots, seeds = attested.calls["Permit"], list(reveals[_SEED_STEP].values())
    is_complete = all(len(calls) == _ORGANISATION_COUNT for calls in (ballots, *reveals.values()))
    reason = "it was attested before all three organisations had voted and revealed their values"
    require_true(is_complete, attested.location, reason)
    _require_order(attested.calls["Submit"], seeds)
    preceding_calls = [*ballots, *seeds]
    for step in _FILE_STEPS:
        step_calls = list(reveals[step].values())
        _require_order(preceding_calls, step_calls)
        preceding_calls = step_calls


def _require_order(preceding_calls: Sequence[SignedCall], reveal_calls: Sequence[SignedCall]) -> None:
    for call in reveal_calls:
        is_in_order = all(preceding.position < call.position for preceding in preceding_calls)
        require_true(is_in_order, call.location, f"the {call.step} came too early")
