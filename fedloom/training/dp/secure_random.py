"""Random numbers from the operating system.

The seed of torch's generator is too short to be a secret, and the job's seed is public on the ledger.
"""

import secrets

import numpy as np
import torch
from torch import Tensor


def sample_uniform(count: int) -> Tensor:
    """Return `count` cryptographically random float64 values in the open interval (0, 1)."""
    return torch.from_numpy(((np.frombuffer(secrets.token_bytes(8 * count), np.uint64) >> 12) + 0.5) / 2**52)


def sample_normal(count: int) -> Tensor:
    """Return `count` cryptographically random float64 values from the standard normal distribution."""
    values: Tensor = torch.special.ndtri(sample_uniform(count))
    return values
