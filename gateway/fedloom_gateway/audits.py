"""Background audits. The gateway keeps the result and bundle of each job's latest audit."""

import logging
import shutil
import threading
import zipfile
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field, computed_field

from fedloom.audit import Audit, AuditStatus, export, read_roots, verify
from fedloom.common.errors import JobError, UserError
from fedloom.common.files import create_private_directory, open_atomic_writer, write_atomically
from fedloom.ledger.contract import Contract
from fedloom.ledger.store.client import StoreClient
from fedloom_gateway.action_log import PendingAction
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.database import get_utc_time
from fedloom_gateway.errors import NotFoundError
from fedloom_gateway.mirror import GatewayEvent, LedgerMirror
from fedloom_gateway.schemas import ResponseModel

logger = logging.getLogger("fedloom")

_BUNDLE_FILE, _STATE_FILE = "bundle.zip", "state.json"


class AuditState(ResponseModel):
    """A job's latest audit. Its `status` is the result: a `state` of `passed` means only that no check failed.

    A `state` of `error` means that the audit could not run, and says nothing about the job.
    """

    state: Literal["none", "running", "passed", "failed", "error"]
    end_time: datetime | None = Field(default=None, alias="ended")
    error: str = ""
    audit: Audit | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> AuditStatus | None:
        """The result of a finished audit. `audit.missing` says what an incomplete one lacks."""
        return self.audit.status if self.audit else None


class AuditRunner:
    """Runs at most one audit per job at a time, each in its own thread, and stores the results on disk."""

    def __init__(self, config: GatewayConfig, store: StoreClient, mirror: LedgerMirror) -> None:
        self._audits_directory = config.state_directory / "audits"
        self._organisation_directory = config.organisation_directory
        self._store, self._mirror = store, mirror
        self._running_jobs: set[str] = set()
        self._lock = threading.Lock()

    def start_audit(self, contract: Contract, log_context: AbstractContextManager[PendingAction]) -> None:
        """Audit the job of `contract` in the background, inside `log_context`, unless its audit is already running."""
        with self._lock:
            if contract.job_name not in self._running_jobs:
                self._running_jobs.add(contract.job_name)
                threading.Thread(target=self._run_audit, args=(contract, log_context), daemon=True).start()

    def get_state(self, job_name: str) -> AuditState:
        """Return the state of the job's running or latest audit."""
        if job_name in self._running_jobs:
            return AuditState(state="running")
        path = self._audits_directory / job_name / _STATE_FILE
        return AuditState.model_validate_json(path.read_bytes()) if path.exists() else AuditState(state="none")

    def get_audit(self, job_name: str) -> Audit:
        """Return the job's latest audit. Raise `NotFoundError` unless it has finished."""
        if not (audit := self.get_state(job_name).audit):
            raise NotFoundError(f"Job {job_name} has no finished audit. Start one, and wait for it.")
        return audit

    def get_bundle_path(self, job_name: str) -> Path:
        """Return the path of the zipped bundle. Raise `NotFoundError` unless the job's latest audit has finished."""
        self.get_audit(job_name)
        return self._audits_directory / job_name / _BUNDLE_FILE

    def _run_audit(self, contract: Contract, log_context: AbstractContextManager[PendingAction]) -> None:
        job_name = contract.job_name
        output_directory = self._audits_directory / job_name
        try:
            with log_context as action:
                audit = self._export_and_verify(contract, output_directory)
                action.detail = audit.failure or audit.status
            state = AuditState(state="passed" if audit.passed else "failed", end_time=get_utc_time(), audit=audit)
        except Exception as error:
            is_expected = isinstance(error, UserError | JobError | OSError)
            logger.error("Cannot audit job %s: %s", job_name, error, exc_info=not is_expected)
            state = AuditState(state="error", end_time=get_utc_time(), error=str(error))
        try:
            write_atomically(output_directory / _STATE_FILE, state.model_dump_json())
        finally:
            self._running_jobs.discard(job_name)
            self._mirror.enqueue_event(GatewayEvent(name="Audited", job_name=job_name))

    def _export_and_verify(self, contract: Contract, output_directory: Path) -> Audit:
        create_private_directory(self._audits_directory)
        (output_directory / _STATE_FILE).unlink(missing_ok=True)
        bundle_directory = output_directory / "bundle"
        try:
            head = export(contract, bundle_directory, [self._store]).head
            roots = read_roots([self._organisation_directory / "roots.pem"]) if self._organisation_directory else ()
            audit = verify(bundle_directory, roots=roots, head=head)
            with (
                open_atomic_writer(output_directory / _BUNDLE_FILE) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                for path in sorted(bundle_directory.rglob("*")):
                    archive.write(path, path.relative_to(bundle_directory))
        finally:
            shutil.rmtree(bundle_directory, ignore_errors=True)
        return audit
