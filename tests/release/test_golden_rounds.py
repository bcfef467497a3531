"""Rules version 1 gives the bytes that the release gave. Never re-record these values to make a test pass."""

import re
from pathlib import Path

import pytest

import fedloom
from tests.release import adapter, golden, scenarios


@pytest.mark.parametrize("name", scenarios.ROUND_SETTINGS)
def test_updates_models_and_reports_have_the_recorded_digests(name: str) -> None:
    rounds = zip(golden.compute_scenario(adapter, name), golden.load_expected("rounds")[name], strict=True)
    for round_number, (actual, expected) in enumerate(rounds, 1):
        assert actual["rejected"] == expected["rejected"], f"round {round_number}"
        assert actual == expected, f"round {round_number}"


def test_ballots_give_the_recorded_rejection_reasons() -> None:
    assert golden.compute_ballot_reasons(adapter) == golden.load_expected("ballots")


def test_a_failed_accuracy_test_gives_the_recorded_rejection_reason(tmp_path: Path) -> None:
    result = fedloom.simulate(scenarios.build_job(3, 1, federation={"min_accuracy": 1.0}), tmp_path, workers=1)
    assert re.fullmatch(r"its accuracy on held-out data is \d+\.\d%, below 100\.0%", result.rounds[0].rejected["0"])
