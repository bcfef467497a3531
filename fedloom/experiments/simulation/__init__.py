"""Simulation: a whole job on one machine, without a ledger."""

from fedloom.experiments.simulation.runner import simulate

__all__ = ["simulate"]
