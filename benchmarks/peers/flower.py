"""FedAvg in Flower's simulator: `python -m benchmarks.peers.flower server|clients CORES WORKLOAD...`.

The first argument says who evaluates. Each client takes one CPU, so that every core has an actor. All workloads share
one simulation, so that Ray starts once.
"""

import functools
import sys

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.simulation import run_simulation

from benchmarks.peers.workload import RoundTimings, Workload, compute_accuracy, count_labels, fit, load_workload


def handle_train(message: Message, _: Context) -> Message:
    """Train the received weights on the client that the message names."""
    workload = _load_with_weights(message.content["config"]["workload"], message.content["arrays"])
    fit(workload, message.content["config"]["task"])
    reply = {"arrays": ArrayRecord(workload.model.state_dict()), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


def handle_evaluate(message: Message, _: Context) -> Message:
    """Evaluate the received weights on one shard of the test set."""
    workload = _load_with_weights(message.content["config"]["workload"], message.content["arrays"])
    config = message.content["config"]
    inputs, labels = (part.tensor_split(config["tasks"])[config["task"]] for part in workload.test)
    metrics = MetricRecord(
        {"num-examples": count_labels(labels), "accuracy": compute_accuracy(workload, (inputs, labels))}
    )
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _load_with_weights(path: str, arrays: ArrayRecord) -> Workload:
    workload = load_workload(path)
    workload.model.load_state_dict(arrays.to_torch_state_dict())
    return workload


class _ScheduledFedAvg(FedAvg):  # type: ignore[misc]
    """FedAvg with the job's own sampled clients, so that a round needs only as many nodes as it has clients."""

    def __init__(self, cohorts: list[list[int]], shards: int) -> None:
        super().__init__()
        self._cohorts, self._shards = cohorts, shards

    def configure_train(
        self, round_number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return _build_messages("train", self._cohorts[round_number - 1], arrays, config, grid)

    def configure_evaluate(
        self, round_number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return _build_messages("evaluate", list(range(self._shards)), arrays, config, grid)


def _build_messages(
    kind: str, tasks: list[int], arrays: ArrayRecord, config: ConfigRecord, grid: Grid
) -> list[Message]:
    configs = (ConfigRecord({**config, "task": task, "tasks": len(tasks)}) for task in tasks)
    contents = (RecordDict({"arrays": arrays, "config": task_config}) for task_config in configs)
    nodes, _ = sample_nodes(grid, len(tasks), len(tasks))
    return [Message(content, node, kind) for content, node in zip(contents, nodes, strict=True)]


def _run_workload(grid: Grid, path: str, shards: int) -> None:
    workload, record, config = load_workload(path), RoundTimings(), ConfigRecord({"workload": path})

    def end_round(round_number: int, arrays: ArrayRecord) -> None:
        if round_number:
            record.end_round(compute_accuracy(_load_with_weights(path, arrays), workload.test) if not shards else 0.0)

    strategy, start = _ScheduledFedAvg(workload.cohorts, shards), ArrayRecord(workload.model.state_dict())
    result = strategy.start(
        grid, start, workload.rounds, train_config=config, evaluate_config=config, evaluate_fn=end_round
    )
    if len(result.train_metrics_clientapp) < workload.rounds:
        raise RuntimeError("Flower's clients failed to train. Their errors are above.")
    if shards:
        record.accuracy = result.evaluate_metrics_clientapp[workload.rounds]["accuracy"]
    record.write_json(path)


def run_server(paths: tuple[str, ...], shards: int, grid: Grid, _: Context) -> None:
    """Run each workload. Clients evaluate `shards` shards of the test set; with 0, the server evaluates."""
    for path in paths:
        _run_workload(grid, path, shards)


def main(evaluator: str, cores: str, *paths: str) -> None:
    """Run the workloads at `paths` in one simulation."""
    client, server = ClientApp(), ServerApp()
    client.train()(handle_train)
    client.evaluate()(handle_evaluate)
    server.main()(functools.partial(run_server, paths, 0 if evaluator == "server" else int(cores)))
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"address": "local", "num_cpus": int(cores), "log_to_driver": False},
    }
    run_simulation(
        server,
        client,
        max(int(cores), *(len(load_workload(path).cohorts[0]) for path in paths)),
        backend_config=backend,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
