"""Federated learning for organisations that do not trust each other.

The public names are imported lazily, so importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedloom.common.errors import JobError, UserError
    from fedloom.experiments.hosting import run
    from fedloom.experiments.simulation import simulate
    from fedloom.experiments.sweeps import sweep
    from fedloom.job import Job
    from fedloom.job.loader import load_job
    from fedloom.metrics.results import Result, RoundResult
    from fedloom.project.prediction import predict

_MODULE_BY_NAME = {
    "Job": "job",
    "JobError": "common.errors",
    "Result": "metrics.results",
    "RoundResult": "metrics.results",
    "UserError": "common.errors",
    "load_job": "job.loader",
    "predict": "project.prediction",
    "run": "experiments.hosting",
    "simulate": "experiments.simulation",
    "sweep": "experiments.sweeps",
}

__all__ = ["Job", "JobError", "Result", "RoundResult", "UserError", "load_job", "predict", "run", "simulate", "sweep"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fedloom' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedloom.{_MODULE_BY_NAME[name]}"), name)
