"""Benchmarks of packed Paillier, a secret-shared round on a ledger, and ten secret-shared ResNet-18 updates."""

import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import phe
import torch
import typer
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from benchmarks.harness import DataOption, build_fashion_job
from benchmarks.tables import format_spread, print_table
from fedloom import load_job, run
from fedloom.aggregation import LATEST_RULES_VERSION, Participation, ServerState, compute_round
from fedloom.aggregation.secure import keys
from fedloom.aggregation.secure.grouping import TensorGrouping, align_exponents
from fedloom.aggregation.secure.secret_sharing import SecretShares, decode_shared_update, encode_shared_update
from fedloom.aggregation.secure.share_holder import ShareHolder
from fedloom.aggregation.secure.transcript import REVEAL_STEPS, RevealedRound
from fedloom.data.samples import SampleSchema
from fedloom.experiments.paillier import cryptosystem
from fedloom.network import is_fabric_installed, running
from fedloom.tensors.update import make_update
from fedloom.training.torch_model import TorchModel

ORGANISATIONS = ("Org1", "Org2", "Org3")
SECRET_SHARED = {"mode": "secret-shared"}


def main(
    data: DataOption,
    part: Annotated[list[str] | None, typer.Option(help="paillier, resnet or round; all if left out.")] = None,
    rounds: Annotated[int, typer.Option(min=2, help="In each mode. The first is not timed.")] = 6,
) -> None:
    """Run the selected privacy benchmarks."""
    parts: dict[str, Callable[[], None]] = {
        "paillier": _time_paillier,
        "resnet": _time_resnet,
        "round": lambda: _time_round(data, rounds),
    }
    for name in part or parts:
        parts[name]()


def _time_call(operation: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.perf_counter()
    return operation(), time.perf_counter() - start_time


def _time_paillier() -> None:
    key, values, peer_value_count = (
        cryptosystem.generate_key(),
        np.random.default_rng(0).integers(-(2**15), 2**15, 20_000),
        100,
    )
    public = phe.PaillierPublicKey(int(key.public_key.n))
    private = phe.PaillierPrivateKey(public, int(key.p), int(key.q))
    ciphertexts, encrypting = _time_call(lambda: key.public_key.encrypt_values(values))
    decrypted, decrypting = _time_call(lambda: key.decrypt_values(ciphertexts, len(values)))
    peer_ciphertexts, their_encrypting = _time_call(
        lambda: [public.encrypt(value) for value in values[:peer_value_count].tolist()]
    )
    peer_decrypted, their_decrypting = _time_call(lambda: list(map(private.decrypt, peer_ciphertexts)))
    if not np.array_equal(decrypted, values) or peer_decrypted != values[:peer_value_count].tolist():
        sys.exit("The values did not come back, so the times do not compare.")
    times = {
        "Encrypt": (encrypting, their_encrypting),
        "Decrypt": (decrypting, their_decrypting),
        "Both": (encrypting + decrypting, their_encrypting + their_decrypting),
    }
    print_table(
        "Paillier with 2,048 bits, both on gmpy2. Fedloom's time includes its table of powers.",
        ["A value", "Fedloom, µs", "python-paillier, µs", "Times as fast"],
        (
            [
                name,
                f"{a / len(values) * 1e6:.0f}",
                f"{b / peer_value_count * 1e6:.0f}",
                f"{b / peer_value_count / a * len(values):.0f}",
            ]
            for name, (a, b) in times.items()
        ),
    )


def _time_resnet() -> None:
    """Run the three organisations' steps one after another on one core, and time the first organisation's."""
    schema = SampleSchema(shape=(3, 224, 224), dtype="uint8", class_count=10)
    torch_model = TorchModel("torchvision.models:resnet18", schema, torch.device("cpu"), seed=1)
    job, layout, previous = load_job({"privacy": SECRET_SHARED}), torch_model.layout, torch_model.get_weights()
    grouping, secret = TensorGrouping(layout, previous), [X25519PrivateKey.generate() for _ in ORGANISATIONS]
    public, random, seconds = (
        list(map(keys.get_public_key, secret)),
        np.random.default_rng(0),
        defaultdict[str, float](float),
    )
    shares_by_holder: list[dict[int, SecretShares]] = [{}, {}, {}]
    metadata = {}
    for client_index in range(10):
        size = 0.005 if client_index < 2 else 0.001
        trained = {
            n: previous[n] + random.standard_normal(previous[n].shape, np.float32) * size for n in layout.averaged
        }
        update = align_exponents(layout, make_update(layout, previous, previous | trained, 1000), job.privacy)
        content = encode_shared_update(grouping, update, b"label", public)
        start_time = time.perf_counter()
        file = decode_shared_update(grouping, previous, content, b"label", 1000)
        for index, key in enumerate(secret):
            shares_by_holder[index][client_index], metadata[client_index] = (
                file.decrypt_shares(index, key),
                file.metadata,
            )
        seconds["reading the files"] += time.perf_counter() - start_time

    @cache
    def read_reveal(step: str, name: str) -> bytes:
        holder, shares = (
            ShareHolder(index := ORGANISATIONS.index(name), secret[index], public, 1, grouping),
            list(shares_by_holder[index].values()),
        )
        steps: dict[str, Callable[[], bytes]] = {
            "coins": holder.derive_random_seeds,
            "projections": lambda: holder.compute_projections(shares, revealed.projection_seed),
            "grams": lambda: holder.compute_grams(shares),
            "sum": lambda: holder.compute_weighted_sum(shares, revealed.sum_weights),
        }
        start_time, content = time.perf_counter(), steps[step]()
        seconds.setdefault(step, time.perf_counter() - start_time)
        return content

    state = ServerState(layout, previous, LATEST_RULES_VERSION)
    owners = {client_index: ORGANISATIONS[client_index % 3] for client_index in range(10)}
    revealed = RevealedRound(
        job, state, grouping, ORGANISATIONS, Participation(owners, frozenset(metadata)), metadata, (), read_reveal
    )
    for step in REVEAL_STEPS:
        for name in ORGANISATIONS:
            read_reveal(step, name)
    (_, report), seconds["the model"] = _time_call(lambda: compute_round(job, state, revealed.read_updates()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_table(
        f"Ten secret-shared updates of ResNet-18 ({grouping.size:,} values) at one organisation, without transfers.",
        ["Step", "Seconds"],
        [*([step, f"{taken:.1f}"] for step, taken in seconds.items()), ["all", f"{sum(seconds.values()):.1f}"]],
    )
    print(f"It rejected clients {list(report.rejected)}. The whole process peaked at {peak / 1e9:.1f} GB.\n")


def _time_round(data: Path, rounds: int) -> None:
    job = build_fashion_job(data, "cnn", rounds, clients=10, samples_per_client=1000, test_samples=2000)
    with (
        tempfile.TemporaryDirectory() as directory,
        running(Path(directory, "network"), embedded=not is_fabric_installed()) as network,
    ):
        results = {
            mode: run(job | {"privacy": {"mode": mode}}, Path(directory, mode), network=network.directory)
            for mode in ("plain", "secret-shared")
        }
    seconds = {mode: [record.seconds for record in result.rounds[1:]] for mode, result in results.items()}
    print_table(
        f"A round of the Fashion-MNIST CNN on the {network.kind} ledger: ten clients of 1,000 samples.",
        ["Mode", "Seconds, median (range)", "Time over plain", "Model"],
        (
            [
                mode,
                format_spread(times),
                f"{statistics.median(times) / statistics.median(seconds['plain']):.2f}",
                digest[:12],
            ]
            for mode, times in seconds.items()
            for digest in [results[mode].model_sha256]
        ),
    )


if __name__ == "__main__":
    typer.run(main)
