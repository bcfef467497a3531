"""The configuration files of a node and an aggregator. `docs/services.md` describes every key."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field

from fedloom.common import plugins
from fedloom.common.config import Settings, read_toml, validate_settings
from fedloom.common.errors import UserError
from fedloom.common.inline_toml import format_key
from fedloom.job import AttackSettings, Count, Device, UnitInterval
from fedloom.job.federation import DEFAULT_DEADLINE_SECONDS
from fedloom.job.fields import Address, FunctionReference, Positive
from fedloom.job.privacy import NodeBudget
from fedloom.job.source import DataSource, LocalPath


class ServiceConfig(Settings):
    """The keys that a node and an aggregator have in common."""

    models: dict[str, FunctionReference] = Field(default_factory=dict)
    """The `module:function` for each model name that is not built in."""
    device: Device = "auto"
    threads: Count | None = None
    jobs: tuple[str, ...] = ()
    """Serve only these jobs, and exit if one of them fails. If empty, serve all that the organisation approved."""
    attack: AttackSettings | None = None
    """For experiments only."""
    vocabulary: tuple[str, ...] = ()
    """The vocabulary of a text job. Only an attack needs it."""


class NodeEntry(Settings):
    """One `[[nodes]]` table: a node's identity, its datasets and the limits on what it releases."""

    identity: LocalPath
    datasets: dict[str, DataSource]
    max_alpha: UnitInterval = 0.0
    """The largest fraction of its samples that the node contributes to a job's pool."""
    min_samples_per_update: Count = 16
    """The fewest distinct samples of its own that an update, and each batch of it, may come from."""
    budget: NodeBudget | None = None

    def get_source(self, dataset_name: str, node_name: str) -> DataSource:
        """Return the local data for `dataset_name`, or raise a UserError that names the node as `node_name`."""
        if dataset_name not in self.datasets:
            raise UserError(f"{node_name} has no dataset {dataset_name!r}. Add it under that node's `datasets`.")
        return self.datasets[dataset_name]


def _require_nodes(nodes: tuple[NodeEntry, ...]) -> tuple[NodeEntry, ...]:
    if not nodes:
        raise ValueError("the list is empty. Add a [[nodes]] table.")
    return nodes


class NodeConfig(ServiceConfig):
    """The configuration of a process that runs one or more nodes of one organisation."""

    store: Address
    """The address of the organisation's own store, which its aggregator serves."""
    nodes: Annotated[tuple[NodeEntry, ...], AfterValidator(_require_nodes)]

    def list_sources(self) -> Iterator[tuple[str, str, DataSource]]:
        """Yield each data source's dataset name, its key within its TOML table, and the source."""
        for node in self.nodes:
            for name, source in node.datasets.items():
                yield name, f"datasets.{format_key(name)}", source


class EvaluationSources(Settings):
    """An aggregator's evaluation data for one dataset name."""

    held_out: DataSource | None = None
    """The data for the accuracy test of updates, and for each round's metrics."""
    target: DataSource | None = None
    """The data on which a job's target accuracy is measured. The default is `held_out`."""
    public: bool = False
    """Whether the operator declares this data to be outside any privacy budget."""


class AnchorConfig(Settings):
    """The EVM endpoint and key with which the ledger's head is anchored, once in `every` rounds."""

    rpc: str
    key: LocalPath
    every: Count = 10


class AggregatorConfig(ServiceConfig):
    """The configuration of an organisation's aggregator."""

    identity: LocalPath
    store_directory: LocalPath = Field(alias="folder")
    listen: Address
    stores: dict[str, Address] = Field(default_factory=dict)
    """Other organisations' store addresses, where they differ from those in the channel configuration."""
    datasets: dict[str, EvaluationSources] = Field(default_factory=dict)
    min_deadline: Positive = DEFAULT_DEADLINE_SECONDS
    """The shortest time in seconds that this aggregator waits for a round's updates, whatever the job's `deadline`."""
    anchor: AnchorConfig | None = None

    def list_sources(self) -> Iterator[tuple[str, str, DataSource]]:
        """Yield each data source's dataset name, its key within its TOML table, and the source."""
        for name, sources in self.datasets.items():
            for key, source in (("held_out", sources.held_out), ("target", sources.target)):
                if source:
                    yield name, key, source


ConfigT = TypeVar("ConfigT", bound=ServiceConfig)


def load_config(config_type: type[ConfigT], path: Path) -> ConfigT:
    """Read and validate the TOML file at `path`.

    Its paths are relative to its directory. Modules that it names are imported from there or the working directory.
    """
    plugins.add_import_directory(path.parent)
    return validate_settings(config_type, read_toml(path), str(path), context=path.parent)
