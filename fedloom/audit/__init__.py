"""Export of a job's audit bundle from the ledger, and offline verification of such a bundle."""

from fedloom.audit.bundle_export import ExportSummary, export
from fedloom.audit.result import Audit, AuditStatus, report_page
from fedloom.audit.trust import Anchors, read_roots
from fedloom.audit.verifier import verify

__all__ = ["Anchors", "Audit", "AuditStatus", "ExportSummary", "export", "read_roots", "report_page", "verify"]
