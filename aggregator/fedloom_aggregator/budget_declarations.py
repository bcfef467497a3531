"""The datasets for which a node of this organisation has a privacy budget."""

from pathlib import Path

from fedloom.common.files import write_atomically
from fedloom.tensors.weights import compute_digest

_DIRECTORY_NAME = "@budgets"
"""No job name contains `@`, so this cannot be a job's directory."""


class BudgetDeclarations:
    """One file in the store's directory for each declared dataset. A declaration outlives jobs and restarts."""

    def __init__(self, store_directory: Path) -> None:
        self._directory = store_directory / _DIRECTORY_NAME

    def add_dataset(self, dataset_name: str, node_name: str) -> None:
        """Record that the node `node_name` has a budget for `dataset_name`."""
        write_atomically(self._get_path(dataset_name), f"{node_name}\n{dataset_name}\n")

    def has_dataset(self, dataset_name: str) -> bool:
        """Return whether any node has declared a budget for `dataset_name`."""
        return self._get_path(dataset_name).exists()

    def _get_path(self, dataset_name: str) -> Path:
        return self._directory / compute_digest(dataset_name.encode())
