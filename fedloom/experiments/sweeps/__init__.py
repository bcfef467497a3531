"""Parameter sweeps: one job simulated under many settings, on Ray. Only the workers import torch."""

from fedloom.experiments.sweeps.driver import sweep
from fedloom.experiments.sweeps.grid import Trial

__all__ = ["Trial", "sweep"]
