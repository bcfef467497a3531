"""FedAvg in NVIDIA FLARE's deployment: `python -m benchmarks.peers.flare default|SECONDS WORKLOAD...`.

A provisioned server and one client for each site, with mutual TLS. The first argument is the interval of all its
polling. The clients are plain executors, which are quicker than its Client API: that adds two polls of 0.5 s.
"""

import os
import sys
import tempfile

import torch
from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.job_config.api import FedJob
from nvflare.recipe.poc_env import PocEnv

from benchmarks.peers.workload import RoundTimings, Workload, compute_accuracy, fit, load_workload


class Trainer(Executor):  # type: ignore[misc]
    """A FLARE client that trains on its site's samples."""

    def execute(self, task_name: str, shareable: Shareable, context: FLContext, abort_signal: Signal) -> Shareable:
        """Train the received weights, and return the result."""
        workload = _load_with_weights(task_name, FLModelUtils.from_shareable(shareable))
        fit(workload, int(context.get_identity_name().removeprefix("site-")) - 1)
        return FLModelUtils.to_shareable(_get_weights(workload))


class Server(FedAvg):  # type: ignore[misc]
    """FLARE's FedAvg, with the workload's path as its task name."""

    def __init__(self, path: str, period: float) -> None:
        workload = load_workload(path)
        super().__init__(num_clients=len(workload.clients), num_rounds=workload.rounds, persistor_id="", task_name=path)
        self.path, self.period, self._task_check_period, self._record = path, period, period, RoundTimings()

    def load_model(self) -> FLModel:
        """Return the initial weights."""
        return _get_weights(load_workload(self.path))

    def save_model(self, model: FLModel) -> None:
        """Evaluate the round's model and record the time, instead of saving the model."""
        if self._received_count < self.num_clients:
            raise RuntimeError("FLARE's clients failed to train.")
        workload = _load_with_weights(self.path, model)
        self._record.end_round(compute_accuracy(workload, workload.test))
        self._record.write_json(self.path)


def _get_weights(workload: Workload) -> FLModel:
    return FLModel(params={name: tensor.numpy() for name, tensor in workload.model.state_dict().items()})


def _load_with_weights(path: str, model: FLModel) -> Workload:
    workload = load_workload(path)
    workload.model.load_state_dict({name: torch.as_tensor(array) for name, array in model.params.items()})
    return workload


def main(polling: str, *paths: str) -> None:
    """Deploy FLARE, and run the workloads at `paths`."""
    sites = len(load_workload(paths[0]).clients)
    job = FedJob("benchmark", min_clients=sites)
    for path in paths:
        job.to_server(Server(path, 0.5 if polling == "default" else float(polling)))
    job.to_clients(Trainer(), tasks=list(paths))
    if polling != "default":
        job.to_server({"server": {"task_request_interval": float(polling)}})
        job.to_clients({"default_task_fetch_interval": float(polling)})
    with tempfile.TemporaryDirectory() as directory:
        os.environ["NVFLARE_POC_WORKSPACE"] = f"{directory}/poc"
        deployment = PocEnv(num_clients=sites, extra={"login_timeout": 120})
        try:
            name = deployment.deploy(job)
            deployment.get_job_result(name)
            if "COMPLETED" not in (status := deployment.get_job_status(name)):
                sys.exit(f"FLARE's job ended as {status}.")
        finally:
            deployment.stop()


if __name__ == "__main__":
    from benchmarks.peers import flare  # so that the job names its classes by this module, and not by __main__

    flare.main(*sys.argv[1:])
