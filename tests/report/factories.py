"""Synthetic results of any size, built without training."""

import random

from fedloom import Result, RoundResult, load_job
from fedloom.metrics.results import PoolResult


def make_round_result(round_number, **fields):
    """Build a `RoundResult` whose fields are empty, except for `fields`."""
    empty_fields = dict.fromkeys(("accuracy", "backdoor_accuracy", "similarity_variance", "weight_divergence"))
    empty_fields |= {name: [] for name in ("accepted", "missing", "accuracy_by_class")}
    empty_fields |= {name: {} for name in ("rejected", "flags", "similarity", "accuracy_by_organisation")}
    return RoundResult(round=round_number, seconds=0.5, model_sha256="ab" * 32, **(empty_fields | fields))


def make_result(rounds=(), job=None, **fields):
    """Build a `Result` with `rounds`, the job settings `job`, and defaults overridden by `fields`."""
    defaults = {
        "ledger": "none",
        "ending": "rounds",
        "layers": ["first", "second"],
        "organisations": {"Org1": ["0", "1"]},
    }
    return Result(
        job=load_job(job or {}).model_dump(mode="json"),
        model_sha256="ab" * 32,
        inputs_sha256="cd" * 32,
        device="cpu",
        rounds=list(rounds),
        **(defaults | fields),
    )


def make_large_result():
    """Build 1,000 rounds of 40 in 10,000 clients, with 300 layers and 1,000 classes. Clients 7000 and 9999 attack."""
    rng, clients = random.Random(1), [str(client) for client in range(10_000)]
    rounds = []
    for round_number in range(1, 1001):
        attackers = ["7000", "9999"] if round_number > 600 else []
        false_positive, absent, *honest = rng.sample(clients[:7000], 40)
        rounds.append(
            make_round_result(
                round_number,
                accuracy=0.9 * round_number / (round_number + 50) + rng.random() / 30,
                backdoor_accuracy=rng.random() / 20,
                accepted=honest,
                rejected={
                    client: f"{rng.randint(150, 300)} of 300 layers are outliers"
                    for client in (false_positive, *attackers)
                },
                missing=[absent],
                flags={
                    client: rng.sample(range(300), 200 if client in attackers else 9)
                    for client in (false_positive, *honest, *attackers)
                },
                similarity={
                    client: (1 + rng.random()) / round_number * (50 if client in attackers else 1)
                    for client in honest + attackers
                },
                similarity_variance=rng.random() / round_number**2,
                weight_divergence=round_number**0.3 / 10,
                accuracy_by_class=[rng.random() for _ in range(1000)] if round_number == 1000 else [],
                accuracy_by_organisation={"Org1": 0.8, "Org2": 0.9, "Org3": None},
                attested=["Org1", "Org2"] + ["Org3"] * (round_number < 900),
                dissenters=["Org3"] * (round_number > 950),
            )
        )
    given = {client: rng.randint(1, 99) for client in clients[:9000]}
    withheld = {client: f"its cap is {int(client) % 40} samples" for client in clients[9000:]}
    return make_result(
        rounds,
        {
            "data": {"clients": 10_000},
            "federation": {"sampled_share": 0.004},
            "attack": {"clients": [7000, 9999], "start_round": 601},
        },
        ledger="fabric",
        layers=[f"encoder.stages.{layer // 30}.blocks.{layer % 30}.attention.output.weight" for layer in range(300)],
        organisations={f"Org{index + 1}": clients[index::3] for index in range(3)},
        notes=["Org3 has no held-out data, so it skipped the accuracy test."],
        pool=PoolResult(sha256="ef" * 32, samples=sum(given.values()), given=given, withheld=withheld),
    )
