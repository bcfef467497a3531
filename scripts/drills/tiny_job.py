"""A job with very cheap rounds, so that a drill spends its time on the faults."""

from typing import Any

from torch import nn


def build_model() -> nn.Module:
    """Return a linear classifier for the 8×8 digits."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def build_job(rounds: int = 100_000, **federation: Any) -> dict[str, Any]:
    """Return a job with two nodes in each of three organisations. `federation` sets keys of that table."""
    return {
        "rounds": rounds,
        "device": "cpu",
        "data": {"clients": 6, "samples_per_client": 40, "test_samples": 60},
        "model": {"name": f"{__name__}:build_model"},
        "federation": {"min_updates": 3, **federation},
    }
