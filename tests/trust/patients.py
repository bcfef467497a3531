"""A table of patients with an identifier and a sensitive column, and jobs and node configurations for it."""

import tomllib

import numpy as np
import tomli_w

from fedloom.protocol.proposal_builder import build_job_spec
from fedloom.service.config import NodeEntry
from fedloom.service.data_limits import NodeDataset
from scripts.drills.cluster import NODES

COLUMNS = ["mrn", "hiv", "age", "chol", "outcome"]
ALLOWED_COLUMNS = ["age", "chol", "outcome"]
BINARY = {"categories": [0, 1]}
FEATURES = {"age": {"range": [0, 100]}, "chol": {"range": [100, 400]}}


def generate_rows(row_count=150):
    """Return rows of `COLUMNS`. `chol` differs in every row, so it identifies a row in an update or a pool."""
    rng = np.random.default_rng(0)
    return [
        [7_000_000 + 37 * index, int(rng.integers(2)), int(rng.integers(20, 90)), 150.5 + index, index % 2]
        for index in range(row_count)
    ]


def write_table(path, rows=None, header=COLUMNS):
    rows = generate_rows() if rows is None else rows
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in ([header] if header else []) + rows))
    return path


def build_job(features=FEATURES, label="outcome", columns=(), **tables):
    """Return the settings of a logistic regression on the dataset `ward`."""
    label_schema = {"column": label, **BINARY} if isinstance(label, str) else label
    table = {"label": label_schema, "features": features, "columns": columns}
    data = {"dataset": "table", "name": "ward", "clients": 3, "table": table}
    return {"device": "cpu", "data": data, "model": {"name": "linear"}, **tables}


def open_node_dataset(source, job, **limits):
    """Return what a node with the data source `source` reads for the settings `job`."""
    node = NodeEntry.model_validate({"identity": "ward", "datasets": {"ward": source}, **limits})
    return NodeDataset(node, "ward", build_job_spec(job, {})[0])


def format_config(service, source):
    """Return the configuration of a `node`, or of an aggregator whose `held_out` or `target` is `source`."""
    if service == "node":
        return tomli_w.dumps({"store": "127.0.0.1:1", "nodes": [{"identity": "ward", "datasets": {"ward": source}}]})
    keys = {"identity": "aggregator", "folder": "store", "listen": "127.0.0.1:1"}
    return tomli_w.dumps(keys | {"datasets": {"ward": {service: source}}})


def write_source(directory, rows=None):
    return {"path": str(write_table(directory / "ward.csv", rows)), "allowed_columns": ALLOWED_COLUMNS}


def configure_node(cluster, organisation, source, **limits):
    """Give the organisation's only node `source`, and the default limits except for `limits`."""
    (service,) = cluster.list_services(organisation, NODES)
    config = tomllib.loads(service.config.read_text())
    config["nodes"] = [{"identity": config["nodes"][0]["identity"], "datasets": {"ward": source}, **limits}]
    service.config.write_text(tomli_w.dumps(config))
    return config["nodes"][0]["identity"]
