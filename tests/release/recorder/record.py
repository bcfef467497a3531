"""Records the fixtures. It runs only in a checkout of commit 4eaacdb; `tests/release/README.md` gives the commands."""

import json
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event
from typing import Any
from unittest.mock import patch

from aggregator.pooling import Pooling
from aggregator.private_work import PrivateWork
from fedloom.experiment.output import open_output
from scripts.drills.dishonesty import replace
from scripts.drills.stage import AGGREGATOR, NODES, staged

import fedloom
from fedloom.audit import export, read_roots, verify
from fedloom.network import identities, nodes, pki, running, users
from gateway import tokens
from tests.privacy import conducts
from tests.release import golden, scenarios
from tests.release.recorder import release_adapter
from tests.release.scenarios import ATTACK, SECRET_SHARED, build_job

CENTURY = timedelta(days=36_500)
BUNDLE_JOBS = {
    **{name: build_job(7, 3, defence={"name": name}, attack=ATTACK) for name in scenarios.LEDGER_DEFENCES},
    "fabric": build_job(
        8,
        3,
        attack=ATTACK,
        federation={"sampled_share": 0.75, "weighting": "samples", "min_accuracy": 0.12},
        pool={"alpha": 0.25, "difficulty": 4},
    ),
    "secret-shared-default": build_job(6, 3, privacy=SECRET_SHARED, attack=ATTACK),
    "secret-shared-fld": build_job(
        6, 2, privacy=SECRET_SHARED | {"min_mix": 4}, defence={"name": "fld"}, attack=ATTACK
    ),
}


def write_expected(name: str, values: object) -> None:
    (golden.FIXTURE_DIRECTORY / f"{name}.json").write_text(json.dumps(values, indent=1, ensure_ascii=False) + "\n")


def write_archive(name: str, directory: Path) -> None:
    """Archive the contents of `directory`, without owners, times, logs, locks or process state."""

    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.name.endswith((".log", ".lock", "supervisor")):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(golden.FIXTURE_DIRECTORY / f"{name}.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=filter_member)


def record_rounds(_: Path) -> None:
    write_expected(
        "rounds", {name: golden.compute_scenario(release_adapter, name) for name in scenarios.ROUND_SETTINGS}
    )
    write_expected("ballots", golden.compute_ballot_reasons(release_adapter))


def record_bundles(directory: Path) -> None:
    """Run each job on a ledger of its own, because a bundle holds the whole chain."""
    audits = {}
    for name in [*BUNDLE_JOBS, "secret-shared-faults"]:
        job_directory, stored = directory / name, directory / "stored" / name
        with running(job_directory / "network", embedded=name != "fabric") as network:
            if name in BUNDLE_JOBS:
                fedloom.run(BUNDLE_JOBS[name], job_directory / "output", network=network.folder)
            else:
                run_job_with_faults(network, job_directory / "output")
        shutil.copytree(job_directory / "output/audit", stored / "audit")
        shutil.copy(network.folder / "Org1/roots.pem", stored)
        audit = verify(stored / "audit", roots=read_roots([stored / "roots.pem"]))
        assert audit.passed, audit.failure
        audits[name] = audit.model_dump(mode="json")
    write_archive("bundles", directory / "stored")
    write_expected("audits", audits)


def run_job_with_faults(network: Any, directory: Path) -> None:
    """Run a secret-shared round in which Org2 complains of client 2, and Org3's nodes send values that wrap."""
    job = build_job(9, 1, privacy=SECRET_SHARED, defence={"name": "none"})
    with staged(network, job, directory) as stage:
        stage.start()
        stage.start("Org2", AGGREGATOR, conducts.complain_of_seat_2)
        stage.start("Org3", NODES, conducts.wrap_around)
        stage.propose()
        stage.final(1, attestations=3)
        export(stage.ledger, directory / "audit", [stage.shelves("Org1")])


def block_before_round_2() -> None:
    replace(PrivateWork, "open", lambda call, *args: Event().wait() if args[-1].round == 2 else call(*args))


def block_before_sealing() -> None:
    replace(Pooling, "seal", lambda *_: Event().wait())


def record_network(directory: Path) -> None:
    """Store a network with a finished job and two interrupted ones, and what the release makes of the latter."""
    for module in (pki, nodes, users):
        patch.object(module, "LIFETIME", CENTURY).start()
    patch.object(pki, "_CLOCK_SKEW", timedelta(days=3650)).start()
    for function in (pki.Authority.certify, identities.certify):
        function.__defaults__ = (*function.__defaults__[:-1], CENTURY)

    stored = directory / "stored"
    interruptions: dict[str, tuple[Callable[[], None], Callable[[Any], bool]]] = {
        "secret-shared": (block_before_round_2, lambda ledger: len(ledger.round(2).submissions) == 6),
        "pool": (block_before_sealing, lambda ledger: sum(offer.complete for offer in ledger.pool().shares) == 3),
    }
    with running(stored / "network", embedded=True) as network:
        finished = fedloom.run(scenarios.NETWORK_JOBS["finished"], directory / "finished", network=network.folder)
        for name, (block_aggregator, is_ready) in interruptions.items():
            with staged(network, scenarios.NETWORK_JOBS[name], directory / name) as stage:
                stage.start(None, NODES)
                stage.start(None, AGGREGATOR, block_aggregator)
                stage.propose()
                stage.until(lambda: is_ready(stage.ledger))  # noqa: B023
                with open_output(stored / name, stage.experiment, "embedded") as output:
                    output.result.ledger_job = stage.name
    write_archive("network", stored)

    with running(stored / "network", embedded=True) as network:
        secret_shared, pool = (
            fedloom.run(scenarios.NETWORK_JOBS[name], stored / name, network=network.folder) for name in interruptions
        )
    fields = {"model_sha256", "accepted", "rejected", "flags", "similarity"}
    expected = {
        "finished": {"job": finished.ledger_job, "model": finished.model_sha256},
        "secret-shared": [record.model_dump(include=fields) for record in secret_shared.rounds[:2]],
        "pool": pool.pool.model_dump(),
    }
    write_expected("network", expected)


def record_results(directory: Path) -> None:
    """Store a finished simulation and two that stop after round 2 and round 1, one of them with privacy accounts."""
    jobs = scenarios.SIMULATED_JOBS
    fedloom.simulate(jobs["finished"], directory / "finished", workers=1)
    for name, last_round in (("unfinished", 2), ("budget", 1)):

        def interrupt_job(record: fedloom.RoundResult, last_round: int = last_round) -> None:
            if record.round == last_round:
                raise InterruptedError

        with suppress(InterruptedError):
            fedloom.simulate(jobs[name], directory / name, workers=1, on_round=interrupt_job)
    write_archive("results", directory)
    budget = fedloom.simulate(jobs["budget"], directory / "budget", workers=1)
    accounts = {path.name: json.loads(path.read_bytes()) for path in sorted(directory.glob("budget/privacy/*.json"))}
    rejected = [record.rejected for record in budget.rounds]
    write_expected("budget", {"epsilon": budget.epsilon, "rejected": rejected, "accounts": accounts})


def record_exported_model(directory: Path) -> None:
    """Store a model of a table with a numeric and a categorical feature, some rows, and its predictions for them."""
    values = scenarios.generate_integers("table", (200, 2)).tolist()
    rows = [f"{age},{'abc'[ward % 3]},{'yes' if age + 40 * (ward % 3) > 40 else 'no'}" for age, ward in values]
    (directory / "table.csv").write_text("\n".join(["age,ward,ill", *rows]))
    table = {
        "label": {"column": "ill", "categories": ["no", "yes"]},
        "features": {"age": {"range": [-128, 128]}, "ward": {"categories": ["a", "b", "c"]}},
    }
    data = {"dataset": "table", "path": str(directory / "table.csv"), "clients": 2, "table": table}
    job = {"rounds": 5, "device": "cpu", "data": data, "train": {"epochs": 5, "learning_rate": 0.3}}
    fedloom.simulate(job | {"model": {"name": "mlp"}}, directory / "output", workers=1)
    (stored := directory / "stored").mkdir()
    shutil.copy(directory / "output/exported.safetensors", stored)
    (stored / "rows.csv").write_text("age,ward\n-100,a\n0,b\n?,c\n90,a\n")
    write_archive("exported", stored)
    write_expected("predictions", fedloom.predict(stored / "exported.safetensors", stored / "rows.csv"))


def record_tokens(directory: Path) -> None:
    """Store a token that lasts a century, one that expired in 2020, and a revoked one."""
    store, expected = tokens.Tokens(directory), {}
    with patch.object(tokens, "MAX_DAYS", CENTURY.days):
        with patch.object(tokens, "now", lambda: datetime(2020, 1, 1, tzinfo=UTC)):
            holders = (("Ada", "admin", CENTURY.days), ("Bo", "viewer", 30), ("Cy", "viewer", CENTURY.days))
            secrets = [store.create(*holder)[1] for holder in holders]
            store.revoke("Cy")
        for secret in secrets:
            expected[secret] = release_adapter.find_token(directory, secret)
    (stored := directory / "stored").mkdir()
    with (
        closing(sqlite3.connect(directory / "tokens.db")) as source,
        closing(sqlite3.connect(stored / "tokens.db")) as to,
    ):
        source.backup(to)
    write_archive("tokens", stored)
    write_expected("tokens", expected)


RECORDERS = {
    "rounds": record_rounds,
    "tokens": record_tokens,
    "exported": record_exported_model,
    "results": record_results,
    "bundles": record_bundles,
    "network": record_network,
}

if __name__ == "__main__":
    for fixture_name in sys.argv[1:] or RECORDERS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            RECORDERS[fixture_name](Path(temporary_directory))
