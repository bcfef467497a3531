"""`fedloom.run`: a job on a real ledger, with the nodes and aggregators of all organisations hosted on this machine."""

from fedloom.experiments.hosting.api import run

__all__ = ["run"]
