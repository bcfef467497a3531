"""Reports as self-contained HTML files, without scripts or network requests."""

from fedloom.report.job import write_report

__all__ = ["write_report"]
