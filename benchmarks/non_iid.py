"""Reproduce the pool paper's figures and tables. Finished trials are kept, so the command resumes."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fedloom
from benchmarks.tables import print_table
from fedloom.common.files import get_bundled_directory
from fedloom.job.loader import parse_changes
from fedloom.metrics.results import Result
from fedloom.report.grid import grid_figure

DATASETS = ("mnist", "fashion-mnist", "cifar10")
ALPHAS = [0.05, 0.2]
SWEEPS: dict[str, dict[str, list[Any]]] = {
    "grid": {"data.beta": [0.2, 0.6, 1.0], "pool.alpha": [0.0, *ALPHAS], "measure.divergence": [True]},
    "unlabelled": {"pool.alpha": ALPHAS, "pool.labels": [False]},
    "equal-steps": {"pool.alpha": ALPHAS, "train.steps": [16]},
    "fedprox": {"pool.alpha": [0.0], "train.proximal": [0.1]},
}
CLIENTS: dict[str, list[Any]] = {
    "data.clients": [1, 5, 10, 15, 20],
    "data.beta": [0.6],
    "pool.alpha": [0.6],
    "train.batch_size": [256],
    "train.learning_rate": [0.1],
}
FIGURES = {"accuracy": "accuracy", "similarity_variance": "similarity", "weight_divergence": "divergence"}


def write_figures(results: Sequence[Result], by_clients: Sequence[Result], output_directory: Path) -> None:
    """Write the figures as SVG files, and print the tables."""
    curves = [r for r in results if not (r.job["train"]["steps"] or r.job["train"]["proximal"])]
    keys = (("data", "dataset"), ("data", "beta"), ("pool", "alpha"), ("pool", "labels"))
    runs = [({f"{table}.{key}": r.job[table][key] for table, key in keys}, r) for r in curves]
    for measure, name in FIGURES.items():
        if figure := grid_figure(runs, measure, colour="pool.alpha", dash="pool.labels", column="data.beta"):
            (output_directory / f"pool-{name}.svg").write_text(figure, encoding="utf-8")

    final_accuracies: dict[tuple[str, str], list[float]] = defaultdict(list)
    for result in results:
        final_accuracies[_describe_method(result.job), result.job["data"]["dataset"]].append(
            100 * (result.rounds[-1].accuracy or 0)
        )
    rows = (
        [method, *(f"{statistics.fmean(final_accuracies[method, dataset]):.1f}" for dataset in DATASETS)]
        for method in sorted({method for method, _ in final_accuracies})
    )
    print_table("Accuracy after the last round, in percent.", ["", *DATASETS], rows)
    rows = ([r.job["data"]["clients"], r.job["seed"], f"{r.rounds[-1].accuracy:.3f}"] for r in by_clients)
    print_table("CIFAR-10 at α = β = 0.6.", ["Clients", "Seed", "Accuracy"], rows)


def _describe_method(job: dict[str, Any]) -> str:
    variants = {
        "no labels": not job["pool"]["labels"],
        "equal steps": job["train"]["steps"],
        "FedProx": job["train"]["proximal"],
    }
    return ", ".join(
        [f"β = {job['data']['beta']:g}", f"α = {job['pool']['alpha']:.2f}", *filter(variants.get, variants)]
    )


def main() -> None:
    """Run every sweep, then write the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/non-iid"))
    parser.add_argument("--data", type=Path, help="holds a folder for each dataset; without it they are downloaded")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    def run_sweep(dataset: str, name: str, over: dict[str, list[Any]]) -> list[Result]:
        print(f"{dataset}: {name}", flush=True)
        changes = parse_changes(options.set) | ({"data.path": str(options.data / dataset)} if options.data else {})
        job = get_bundled_directory("jobs") / "non-iid" / f"{dataset}.toml"
        trials = fedloom.sweep(job, options.out / f"{dataset}-{name}", over | {"seed": options.seeds}, changes=changes)
        if failed := [f"{trial.name}: {trial.error}" for trial in trials if not trial.result]:
            raise SystemExit("\n".join(failed))
        return [trial.result for trial in trials if trial.result]

    results = [
        result for dataset in DATASETS for name, over in SWEEPS.items() for result in run_sweep(dataset, name, over)
    ]
    write_figures(results, run_sweep("cifar10", "clients", CLIENTS), options.out)


if __name__ == "__main__":
    main()
