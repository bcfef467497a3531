"""Accuracy on the UCI Heart Disease data with local, federated and pooled training."""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fedloom
from benchmarks.tables import print_table
from fedloom.common.files import get_bundled_directory
from fedloom.data.partitioned_dataset import load_partitioned_dataset
from fedloom.data.samples import Samples
from fedloom.experiments.setup import set_up_experiment
from fedloom.metrics import measure, measure_trusted
from fedloom.metrics.disclosure import compute_releasable_counts
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.training import devices
from fedloom.training.evaluation import evaluate_model
from fedloom.training.loop import fit

HOSPITALS = ("Cleveland", "Hungary", "Switzerland", "Long Beach")
FIGURES = ("accuracy", "auroc", "sensitivity", "specificity")


def compare_training_methods(job: fedloom.Job) -> Iterator[tuple[str, list[SampleOutcomes], list[float]]]:
    """Yield each training method's name, its outcomes at each hospital, and each hospital's rejected fraction."""
    experiment, partition = set_up_experiment(job), load_partitioned_dataset(job)
    torch_model, tests = (
        experiment.torch_model,
        [partition.test[np.flatnonzero(partition.test_origins == n)] for n in range(len(HOSPITALS))],
    )

    def train_centrally(samples: Samples, batches: int) -> list[SampleOutcomes]:
        steps = {
            "steps": job.rounds * job.train.count_steps(len(samples)),
            "batch_size": job.train.batch_size * batches,
        }
        model = fit(torch_model, experiment.initial_weights, samples, job.train.model_copy(update=steps), job.seed)
        return [evaluate_model(torch_model, model, test) for test in tests]

    for name, client_samples in zip(HOSPITALS, experiment.clients, strict=True):
        yield f"{name} alone", train_centrally(client_samples, 1), []
    for defence in ("none", "default"):
        with tempfile.TemporaryDirectory() as output_directory:
            rounds = fedloom.simulate(
                fedloom.load_job(job, {"defence.name": defence}), output_directory, workers=1
            ).rounds
            model = torch_model.parse_weights(Path(output_directory, "model.safetensors").read_bytes())
        rejected = [sum(str(n) in record.rejected for record in rounds) / len(rounds) for n in range(len(HOSPITALS))]
        yield f"Federated, defence `{defence}`", [evaluate_model(torch_model, model, test) for test in tests], rejected
    yield "Pooled", train_centrally(Samples.from_parts(experiment.clients), len(HOSPITALS)), []


def compare_released_figures(outcomes: list[SampleOutcomes]) -> list[list[float]]:
    """Return `FIGURES` from the hospitals' exact counts and from their released counts; NaN if omitted."""
    exact = measure_trusted({str(n): outcome.compute_counts(2) for n, outcome in enumerate(outcomes)})
    released = measure({str(n): compute_releasable_counts(outcome, 2) for n, outcome in enumerate(outcomes)})
    return [
        [({"accuracy": each.accuracy or 0} | each.metrics).get(name, np.nan) for name in FIGURES]
        for each in (exact, released)
    ]


def main() -> None:
    """Compare the training methods over several seeds, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="holds the four processed.*.data files")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    metrics, comparisons = defaultdict(list), []
    rejections: defaultdict[str, list[Any]] = defaultdict(list)
    for seed in range(1, options.seeds + 1):
        job = fedloom.load_job(
            get_bundled_directory("jobs") / "heart-disease.toml", {"data.path": options.directory, "seed": seed}
        )
        with devices.limit_threads(1):
            for method, outcomes, rejected in compare_training_methods(job):
                overall = measure_trusted({str(n): outcome.compute_counts(2) for n, outcome in enumerate(outcomes)})
                metrics[method].append(
                    [*(outcome.accuracy for outcome in outcomes), overall.accuracy or 0, overall.metrics["auroc"]]
                )
                rejections[method] += [rejected] if rejected else []
                comparisons += [compare_released_figures(outcomes)] if "`default`" in method else []
    rows = []
    for method, runs in metrics.items():
        means, deviations = np.mean(runs, axis=0), np.std(runs, axis=0)
        entries = [
            f"{100 * mean:.1f} ± {100 * deviation:.1f}" for mean, deviation in zip(means, deviations, strict=True)
        ]
        rows.append([method, *entries[:-1], f"{means[-1]:.3f}"])
    rows += [
        [f"Rejected: {method}", *map("{:.1%}".format, np.mean(r, axis=0)), "", ""]
        for method, r in rejections.items()
        if r
    ]
    print_table(f"Accuracy in percent, over {options.seeds} seeds", ["Trained", *HOSPITALS, "All four", "AUROC"], rows)
    exact, released = np.swapaxes(comparisons, 0, 1)
    differences = np.ma.masked_invalid(released - exact)
    statistics = {
        "Exact, mean": exact.mean(axis=0),
        "Exact, standard deviation": exact.std(axis=0),
        "Fraction of seeds with a released figure": np.isfinite(released).mean(axis=0),
        "Released minus exact, mean": differences.mean(axis=0).filled(np.nan),
        "Largest difference": abs(differences).max(axis=0).filled(np.nan),
    }
    rows = [[name, *map("{:.3f}".format, values)] for name, values in statistics.items()]
    print_table("Exact and released figures of the federated model", ["", *FIGURES], rows)


if __name__ == "__main__":
    main()
